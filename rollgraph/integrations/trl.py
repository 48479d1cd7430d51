"""Lets TRL's `GRPOTrainer` generate through rollgraph."""

import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from rollgraph.client.blocking import Client
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.export import adapters
from rollgraph.types import Prompt, Rollout

__all__ = ["rollout_func"]


def rollout_func(client: Client, **options: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """For `GRPOTrainer(rollout_func=...)`, with a PEFT model and `use_vllm=False`.

    The adapter is published whenever it has changed. Sampling follows the trainer's config, and
    `options` override that.
    """
    line = {key: options[key] for key in ("policy", "model") if key in options}
    published: dict[bytes, int] = {}

    def current_version(trainer: Any) -> int:
        from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]

        outcome: list[Any] = [None]
        if trainer.accelerator.is_main_process:
            try:
                outcome[0] = publish_if_changed(trainer)
            except RollgraphError as error:  # the other ranks wait for an answer
                outcome[0] = error
        [version] = broadcast_object_list(outcome)
        if isinstance(version, RollgraphError):
            raise version
        return int(version)

    def publish_if_changed(trainer: Any) -> int:
        # By content: a step count misses a loaded checkpoint, and evaluation changes nothing.
        model = trainer.accelerator.unwrap_model(trainer.model)
        digest = hashlib.sha256(adapters.export(model)[1].data).digest()
        if digest not in published:
            version = client.publish(model, metadata={"step": trainer.state.global_step}, **line)
            published.clear()
            published[digest] = version
        return published[digest]

    def generate(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        sampling = _sampling(trainer) | options
        sampling["version"] = current_version(trainer)
        # The trainer has repeated each prompt already. As one group, its prefill is shared.
        runs = [Prompt(prompt, n=len(list(run))) for prompt, run in itertools.groupby(prompts)]
        groups = client.generate(runs, **sampling)
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        for _, rollout in pairs:
            if rollout.finish_reason not in ("stop", "length"):  # TRL would train on it
                raise RollgraphError(
                    f"a rollout ended with {rollout.error or rollout.finish_reason}"
                )
        # TRL leaves the tokens with a 0 here out of its loss.
        masks = [[int(not forced) for forced in rollout.forced or ()] for _, rollout in pairs]
        return {
            **({"env_mask": masks} if any(masks) else {}),
            "prompt_ids": [group.prompt_token_ids for group, _ in pairs],
            "completion_ids": [rollout.token_ids for _, rollout in pairs],
            "logprobs": [_tempered_logprobs(rollout) for _, rollout in pairs],
        }

    return generate


def _tempered_logprobs(rollout: Rollout) -> list[float]:
    """Under the temperature alone, since TRL subtracts them from such logprobs of its own.

    Otherwise its off-policy mask would take truncation for drift. It passes over a NaN, which
    stands for a token that had no alternative, or whose logprob the engine could not tell.
    """
    count = len(rollout.logprobs)
    temperatures = rollout.temperatures or [1.0] * count
    offsets = rollout.logprob_offsets or [0.0] * count
    return [
        logprob + offset if temperature and offset is not None else math.nan
        for logprob, temperature, offset in zip(
            rollout.logprobs, temperatures, offsets, strict=True
        )
    ]


def _sampling(trainer: Any) -> dict[str, Any]:
    config = trainer.args
    for name, value in (("use_vllm", config.use_vllm), ("tools", getattr(trainer, "tools", None))):
        if value:
            raise InvalidRequest(f"rollout_func cannot go with the trainer's {name}", name)
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
    return {
        **{name: getattr(config, name) for name in names},
        "max_tokens": config.max_completion_length,
        "stop_token_ids": [trainer.processing_class.eos_token_id],
        **(config.generation_kwargs or {}),
    }
