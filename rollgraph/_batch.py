"""Groups or trajectories as padded tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rollgraph.errors import InvalidRequest
from rollgraph.types import Group, Span, Trajectory

if TYPE_CHECKING:
    from torch import Tensor, device


@dataclass(frozen=True)
class Batch:
    """A row for each rollout or trajectory, padded on the right. Column t is about token t."""

    input_ids: "Tensor"
    attention_mask: "Tensor"
    mask: "Tensor"  # of the sampled tokens
    logprobs: "Tensor"  # 0 outside the mask
    versions: "Tensor"  # -1 outside the mask
    group: "Tensor"  # for each row, the place in the input that it came from


def to_tensors(
    items: Iterable[Group | Trajectory], *, pad_token_id: int = 0, device: "device | str" = "cpu"
) -> Batch:
    """Every rollout gets a row, whatever its finish reason, so that rows line up with rewards."""
    import torch

    rows = [(place, *row) for place, item in enumerate(items) for row in _rows(item, place)]
    shape = len(rows), max((len(ids) for _, ids, *_ in rows), default=0)
    input_ids, versions = np.full(shape, pad_token_id, np.int64), np.full(shape, -1, np.int64)
    attention_mask, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    mask = np.zeros(shape, bool)
    for row, (_, ids, sampled, values, spans) in enumerate(rows):
        input_ids[row, : len(ids)], attention_mask[row, : len(ids)] = ids, 1
        mask[row, : len(ids)], logprobs[row, : len(ids)] = sampled, values
        for span in spans:
            versions[row, span.start : span.end] = span.version
    versions[~mask], logprobs[~mask] = -1, 0  # forced tokens have both
    group = np.array([row[0] for row in rows], np.int64)
    arrays = input_ids, attention_mask, mask, logprobs, versions, group
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def _rows(
    item: object, place: int
) -> Iterator[tuple[list[int], list[bool], list[float], list[Span]]]:
    if isinstance(item, Trajectory):
        yield item.token_ids, item.mask, item.logprobs, item.weight_versions
    elif isinstance(item, Group):
        prompt, by = item.prompt_token_ids, len(item.prompt_token_ids)
        for r in item.rollouts:
            spans = [
                Span(s.version, s.start + by, s.end + by, s.replica) for s in r.weight_versions
            ]
            mask = [False] * by + [not forced for forced in r.forced or [False] * len(r.token_ids)]
            yield prompt + r.token_ids, mask, [0.0] * by + r.logprobs, spans
    else:
        raise InvalidRequest(f"items[{place}] is neither a Group nor a Trajectory", "items")
