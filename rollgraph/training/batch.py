"""Groups or trajectories as padded tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rollgraph.errors import InvalidRequest
from rollgraph.types import FinishReason, Group, ImageLayout, Rollout, Score, Trajectory

if TYPE_CHECKING:
    from torch import Tensor, device, nn


@dataclass(frozen=True)
class Batch:
    """A row for each rollout or trajectory, padded on the right. Column t is about token t."""

    input_ids: "Tensor"
    attention_mask: "Tensor"
    mask: "Tensor"  # of the sampled tokens, in rows that did not end with an error
    logprobs: "Tensor"  # 0 outside the mask
    versions: "Tensor"  # -1 outside the mask
    group: "Tensor"  # for each row, the place in the input that it came from
    finish_reasons: list[FinishReason | None]  # of each row
    temperatures: "Tensor"  # 0 outside the mask, and where a token had no alternative
    tempered_logprobs: "Tensor"  # under those temperatures alone; NaN if the engine gave none
    images: list[list[str]] = field(repr=False)  # each row's files, as data URLs
    image_layouts: list[ImageLayout | None] = field(repr=False)
    # [rows, tokens, layers, k]; -1 where the sampler read no token: at a row's last, and after it
    routed_experts: "Tensor | None" = None

    def __getitem__(self, rows: "slice | Sequence[int] | Tensor") -> "Batch":
        """Some of the rows, as for a micro-batch. They keep all their columns."""
        import torch

        index = rows if isinstance(rows, slice) else torch.as_tensor(rows).cpu()
        numbers = torch.arange(len(self.input_ids))[index].reshape(-1).tolist()

        def pick(value: Any) -> Any:
            if isinstance(value, list):
                return [value[number] for number in numbers]
            return value[numbers] if isinstance(value, torch.Tensor) else value

        return Batch(**{one.name: pick(getattr(self, one.name)) for one in fields(self)})

    @property
    def model_inputs(self) -> dict[str, "Tensor"]:
        """The arguments of a transformers model. Each use computes the images' pixels anew."""
        inputs = {"input_ids": self.input_ids, "attention_mask": self.attention_mask}
        if not any(self.images):
            return inputs
        from rollgraph.training.images import image_inputs

        return inputs | image_inputs(self.input_ids, self.images, self.image_layouts)

    def forward(self, model: "nn.Module", **arguments: Any) -> Any:
        """`model(**model_inputs, **arguments)`, also where a row has sampled an image token."""
        inputs = self.model_inputs
        if not any(self.images):
            return model(**inputs, **arguments)
        from rollgraph.training.images import hiding_strays

        with hiding_strays(model, self.input_ids, self.image_layouts) as input_ids:
            return model(**inputs | {"input_ids": input_ids}, **arguments)

    def align(self, scores: Sequence[Score]) -> "Tensor":
        """What `score` gave for this batch's items, in the shape of `mask`. It is 0 outside it."""
        import torch

        if len(scores) != len(self.mask):
            raise InvalidRequest(f"{len(scores)} scores for {len(self.mask)} rows", "scores")
        mask, values = self.mask.cpu(), torch.zeros(self.mask.shape, dtype=torch.float32)
        for row, length in enumerate(self.attention_mask.sum(1).tolist()):
            start = length - len(scores[row].logprobs)  # A score runs to the end of its sequence.
            if start < 1 or mask[row, :start].any():
                raise InvalidRequest(f"scores[{row}] does not fit row {row} of the batch", "scores")
            values[row, start:length] = torch.tensor(scores[row].logprobs)
        return values.masked_fill(~mask, 0).to(self.mask.device)

    def log_ratio(self, logits: "Tensor") -> "Tensor":
        """For each sampled token, the log of the trainer's probability over the sampler's.

        `logits` is the model's whole output for `input_ids`. The result is differentiable, is in
        float32, and has the shape of `mask`. It is 0 outside the mask, and for a token that had no
        alternative. Both sides are taken at the token's temperature. The factor by which
        truncation, a bias, a penalty or a constraint changed its probability is held fixed.
        """
        from rollgraph.training.logprobs import tempered_logprobs

        if logits.dim() != 3 or logits.shape[:2] != self.input_ids.shape:
            rows, width = self.input_ids.shape
            raise InvalidRequest(
                f"logits must be the model's whole output for input_ids, with the shape "
                f"[{rows}, {width}, vocabulary], not {list(logits.shape)}",
                "logits",
            )
        chosen = self.mask & (self.temperatures > 0)
        sampler = self.tempered_logprobs[chosen].to(logits.device)
        if sampler.isnan().any():
            raise InvalidRequest(
                "a vLLM pool could not report the logprobs that this ratio needs, and its log says "
                "why. Sample with `pool=` set to another backend; or, under logprobs_mode "
                "'processed', with no truncation, bias, penalty, min_tokens or constraint",
                "pool",
            )
        at_rows, at_columns = chosen.to(logits.device).nonzero(as_tuple=True)
        token_ids = self.input_ids[chosen].to(logits.device)
        temperatures = self.temperatures[chosen].to(logits.device)
        # A token was drawn from the logits of the position before it.
        trainer = tempered_logprobs(logits, at_rows, at_columns - 1, token_ids, temperatures)
        return sampler.new_zeros(chosen.shape).index_put((at_rows, at_columns), trainer - sampler)


def to_tensors(
    items: Iterable[Group | Trajectory], *, pad_token_id: int = 0, device: "device | str" = "cpu"
) -> Batch:
    """Every rollout gets a row, whatever its finish reason, so that rows line up with rewards.

    A turn that several trajectories share is in the mask of the first of them only.
    """
    import torch

    rows = [(place, row) for place, item in enumerate(items) for row in _rows(item, place)]
    shape = len(rows), max((len(row.token_ids) for _, row in rows), default=0)
    input_ids = np.full(shape, pad_token_id, np.int64)
    attention_mask = np.zeros(shape, np.int64)
    mask = np.zeros(shape, bool)
    logprobs = np.zeros(shape, np.float64)
    offsets = np.zeros(shape, np.float64)
    temperatures = np.ones(shape, np.float32)
    versions = np.full(shape, -1, np.int64)
    counted: set[str] = set()  # the ids of turns
    for number, (_, row) in enumerate(rows):
        length = len(row.token_ids)
        input_ids[number, :length] = row.token_ids
        attention_mask[number, :length] = 1
        logprobs[number, :length] = row.logprobs
        if row.finish_reason != "error":  # It was cut short, so its reward says nothing about it.
            mask[number, :length] = row.mask
            for turn in row.turns:
                if turn.id in counted:
                    mask[number, turn.start : turn.end] = False
                counted.add(turn.id)
        if row.temperatures is not None:
            temperatures[number, :length] = row.temperatures[:length]
        if row.logprob_offsets is not None:
            offsets[number, :length] = row.logprob_offsets[:length]  # None becomes NaN.
        for span in row.weight_versions:
            versions[number, span.start : span.end] = span.version
    versions[~mask] = -1
    logprobs[~mask] = offsets[~mask] = temperatures[~mask] = 0

    routing = _routing(rows, shape)

    def tensor(array: np.ndarray) -> "Tensor":
        return torch.from_numpy(array).to(device)

    return Batch(
        input_ids=tensor(input_ids),
        attention_mask=tensor(attention_mask),
        mask=tensor(mask),
        logprobs=tensor(logprobs.astype(np.float32)),
        versions=tensor(versions),
        group=tensor(np.array([place for place, _ in rows], np.int64)),
        finish_reasons=[row.finish_reason for _, row in rows],
        temperatures=tensor(temperatures),
        tempered_logprobs=tensor((logprobs + offsets).astype(np.float32)),
        routed_experts=None if routing is None else tensor(routing),
        images=[row.images for _, row in rows],
        image_layouts=[row.image_layout for _, row in rows],
    )


def _routing(rows: list[tuple[int, Trajectory]], shape: tuple[int, int]) -> np.ndarray | None:
    given = [row.routed_experts for _, row in rows if row.routed_experts is not None]
    if not given:
        return None
    per_token = given[0].shape[1:]
    routing = np.full((*shape, *per_token), -1, np.int16)
    for number, (place, row) in enumerate(rows):
        if not any(row.mask):
            continue
        own, read = row.routed_experts, len(row.token_ids) - 1
        if own is None or own[:read].shape != (read, *per_token):
            raise InvalidRequest(
                f"items[{place}] lacks routed_experts of the shape {[read, *per_token]}. "
                "If one item has them, all must",
                "items",
            )
        routing[number, :read] = own[:read]
    return routing


def _rows(item: object, place: int) -> Iterator[Trajectory]:
    if isinstance(item, Trajectory):
        yield item
    elif isinstance(item, Group):
        yield from (_with_prompt(item, rollout) for rollout in item.rollouts)
    else:
        raise InvalidRequest(f"items[{place}] is neither a Group nor a Trajectory", "items")


def _with_prompt(group: Group, rollout: Rollout) -> Trajectory:
    given = len(group.prompt_token_ids)
    forced = rollout.forced or [False] * len(rollout.token_ids)
    zeros = [0.0] * given
    return Trajectory(
        token_ids=group.prompt_token_ids + rollout.token_ids,
        mask=[False] * given + [not one for one in forced],
        logprobs=zeros + rollout.logprobs,
        temperatures=zeros + rollout.temperatures if rollout.temperatures else None,
        logprob_offsets=[*zeros, *rollout.logprob_offsets] if rollout.logprob_offsets else None,
        weight_versions=[
            replace(span, start=span.start + given, end=span.end + given)
            for span in rollout.weight_versions
        ],
        finish_reason=rollout.finish_reason,
        policy=group.policy,
        logprobs_mode=group.logprobs_mode,
        routed_experts=rollout.routed_experts,
        images=group.options.get("images") or [],
        image_layout=group.image_layout,
    )
