"""Lets TRL's `GRPOTrainer` generate through rollgraph."""

import hashlib
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rollgraph import private_api
from rollgraph.client.blocking import Client
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.export.checkpoints import Checkpoint
from rollgraph.export.ranks import Exported, Ranks
from rollgraph.process.log import get_logger
from rollgraph.types import Group, Prompt, Rollout

__all__ = ["rollout_func"]

logger = get_logger()


def rollout_func(client: Client, **options: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """For `GRPOTrainer(rollout_func=...)`, with `use_vllm=False`, in each of its processes.

    The adapter or the full weights are published whenever they have changed. Sampling follows the
    trainer's config, and `options` override that.
    """
    published: dict[object, int] = {}  # on rank 0

    def publish_if_changed(step: int, exported: Exported) -> int:
        # By content: a step count misses a loaded checkpoint, and evaluation changes nothing.
        if (content := _content(exported)) not in published:
            line = options.get("policy"), options.get("model")
            version = client._run(client._async._publish(exported, {"step": step}, None, *line))
            published.clear()
            published[content] = version
        return published[content]

    def generate(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        sampling = _sampling(trainer, options)
        ranks = Ranks(trainer.accelerator.unwrap_model(trainer.model), None)
        sampling["version"] = ranks.run(partial(publish_if_changed, trainer.state.global_step))
        if trainer.tools:  # The trainer parses the calls, so its own template must offer the tools.
            prompts, has_images = private_api.trl_prompt_ids(trainer, prompts)
            _refuse_images(has_images)
            sampling["chat_template_kwargs"] = None
        _check_correction(trainer)
        private_api.stand_in_for_vllm(
            trainer, partial(_after_tools, client, sampling), client.max_model_len
        )
        pairs = _sample(client, prompts, sampling)
        # TRL leaves the tokens with a 0 here out of its loss.
        masks = [[int(not forced) for forced in rollout.forced or ()] for _, rollout in pairs]
        if any(masks) and trainer.tools:
            raise InvalidRequest("decoding: with tools, TRL would train on forced tokens", "tools")
        return {
            **({"env_mask": masks} if any(masks) else {}),
            "prompt_ids": [group.prompt_token_ids for group, _ in pairs],
            "completion_ids": [rollout.token_ids for _, rollout in pairs],
            "logprobs": [_tempered_logprobs(rollout) for _, rollout in pairs],
        }

    return generate


def _content(exported: Exported) -> object:
    if isinstance(exported, Checkpoint):
        return tuple(tensor.digest for tensor in exported.manifest)
    return hashlib.sha256(exported[1].data).digest()


def _sample(
    client: Client, prompts: list[Any], sampling: dict[str, Any]
) -> list[tuple[Group, Rollout]]:
    # The trainer has repeated each prompt already. As one group, its prefill is shared.
    runs = [Prompt(prompt, n=len(list(run))) for prompt, run in itertools.groupby(prompts)]
    groups = client.generate(runs, **sampling)
    pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
    for _, rollout in pairs:
        if rollout.finish_reason not in ("stop", "length"):  # TRL would train on it
            raise RollgraphError(f"a rollout ended with {rollout.error or rollout.finish_reason}")
    return pairs


def _after_tools(
    client: Client, sampling: dict[str, Any], prompts: list[list[int]], has_images: bool
) -> tuple[list[list[int]], list[list[float]]]:
    _refuse_images(has_images)
    rollouts = [rollout for _, rollout in _sample(client, prompts, sampling)]
    return [one.token_ids for one in rollouts], [_tempered_logprobs(one) for one in rollouts]


def _refuse_images(has_images: bool) -> None:
    if has_images:
        raise InvalidRequest("rollout_func cannot take images with the trainer's tools", "tools")


def _check_correction(trainer: Any) -> None:
    """TRL refuses this pair of settings, but only if it was made with `use_vllm`."""
    by_sequence = trainer.vllm_importance_sampling_mode.startswith("sequence")
    if trainer.vllm_importance_sampling_correction and trainer.loss_type == "vespo" and by_sequence:
        trainer.vllm_importance_sampling_correction = False
        logger.warning(
            "TRL will not correct for the sampler's rounding: its VESPO loss needs a "
            "vllm_importance_sampling_mode of token_truncate or token_mask"
        )


def _tempered_logprobs(rollout: Rollout) -> list[float]:
    """Under the temperature alone, since TRL subtracts them from such logprobs of its own.

    Otherwise its correction and its off-policy mask would take truncation for drift. It passes over
    a NaN: that is a token that had no alternative, or whose logprob the engine could not tell.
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


def _sampling(trainer: Any, options: dict[str, Any]) -> dict[str, Any]:
    config = trainer.args
    if config.use_vllm:
        raise InvalidRequest("rollout_func cannot go with the trainer's use_vllm", "use_vllm")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
    sampling = {
        **{name: getattr(config, name) for name in names},
        "max_tokens": config.max_completion_length,
        "stop_token_ids": trainer.eos_token_ids,
        **(config.generation_kwargs or {}),
        **options,
    }
    if isinstance(seed := sampling.get("seed"), int):  # Several processes may share one group.
        processes = trainer.accelerator
        sampling["seed"] = seed * processes.num_processes + processes.process_index
    return sampling
