"""Shows that this backend computes what transformers does, on a miniature twin of the model.

mlx-lm ignores config keys that it does not know, and says nothing. The real model may be too large
for transformers, or quantized. But a fault in how a config is read shows at any size.
"""

import contextlib
import random
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from deployments.backends.base import EngineSpec
from deployments.backends.mlx import miniature
from deployments.backends.mlx.checkpoint import open_model
from deployments.backends.mlx.layers import layer_index
from deployments.backends.mlx.model import Model
from deployments.backends.mlx.pipeline import FirstShard, LocalShards
from deployments.backends.mlx.sites import Sites, find_sites
from deployments.backends.proof import refusal
from rollgraph.protocol.tensors import Array
from weights.model.info import ModelInfo, SetupError

CHUNKS = (20, 17, 1, 1, 1)  # a prefill in two steps, and then decoding
LARGEST_GAP = 1e-3  # between two logits, as a share of the logits' spread
TRIES = 2  # A near tie between two experts can go either way.

_NO_EFFECT = re.compile(r"_.*|.*(_id|_range|dropout|dtype|version)|architectures|rope_parameters")


@dataclass(frozen=True)
class Findings:
    """What the twin has shown, besides equal logits."""

    sites: Sites
    reports_routing: bool  # The model has experts, and the recorded ones are transformers' own.


@dataclass(frozen=True)
class _Pass:
    """What one sequence gave."""

    tokens: list[int]
    logits: Array
    experts: dict[int, Array]  # [positions, k], by layer


def prove(spec: EngineSpec) -> Findings:
    """Raises `Unproven` unless the twin gives transformers' logits, whole and in any shards."""
    info = spec.model
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        with _refusing(info, "transformers cannot run a miniature of it, to check mlx-lm against"):
            reference = miniature.build(info)
            expected = [_plain_pass(reference, seed, info.max_model_len) for seed in range(TRIES)]
            reference.save_pretrained(folder)
        small = replace(info, source=folder, revision=None, vision=False)
        twin = replace(spec, model=small, dtype="float32", shards=None)
        with _refusing(info, "mlx-lm cannot run it"):
            opened = open_model(Path(folder), reference.config)
            sites = find_sites(reference, opened)
            gap, same_experts = _compare(Model(twin, None, sites), expected)
        if not gap <= LARGEST_GAP:
            cause = f"in a miniature of it, mlx-lm's logits are {gap:.1%} from transformers'"
            if unread := _unread_keys(info, opened):
                cause += f". mlx-lm does not read {', '.join(unread)} in its config"
            raise refusal("mlx", info, cause)
        if spec.shards:
            with _refusing(info, "it cannot be split into shards"):
                split = replace(twin, shards=LocalShards(spec.shards.count))
                if not _compare(FirstShard(split, None, sites), expected)[0] <= LARGEST_GAP:
                    raise ValueError("its layers give other logits when they run apart")
    return Findings(sites, same_experts)


@contextlib.contextmanager
def _refusing(info: ModelInfo, cause: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise refusal("mlx", info, f"{cause}: {' '.join(str(error).split()):.300}") from error


def _plain_pass(reference: Any, seed: int, context: int) -> _Pass:
    tokens = random.Random(seed).choices(range(3, miniature.VOCABULARY), k=sum(CHUNKS))[:context]
    layers = {
        module: layer_index(name)
        for name, module in reference.named_modules()
        if name.endswith(".experts")
    }
    experts = {}

    def note(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if torch.is_tensor(value) and not value.is_floating_point():
                experts[layers[module]] = value.reshape(len(tokens), -1).numpy()

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in layers:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        logits = reference(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return _Pass(tokens, logits.numpy(), experts)


def _cached_pass(model: Model, tokens: list[int]) -> _Pass:
    cache = model.new_cache()
    logits = []
    routing = []
    for chunk in np.split(np.array(tokens, np.int32), np.cumsum(CHUNKS)):
        if len(chunk):
            logits.append(np.array(model(mx.array(chunk)[None], cache)[0]))
            if model.routing is not None:
                routing.append(np.array(model.routing[0]))
    by_layer = np.concatenate(routing).swapaxes(0, 1) if routing else ()
    return _Pass(tokens, np.concatenate(logits), dict(enumerate(by_layer)))


def _compare(model: Model, passes: list[_Pass]) -> tuple[float, bool]:
    """The gap between the logits, and whether both used the same experts."""
    for expected in passes:
        got = _cached_pass(model, expected.tokens)
        gap = float(np.abs(got.logits - expected.logits).max() / expected.logits.std())
        if gap <= LARGEST_GAP:
            break
    same_experts = bool(expected.experts) and all(
        layer in got.experts and np.array_equal(np.sort(got.experts[layer]), np.sort(chosen))
        for layer, chosen in expected.experts.items()
    )
    return gap, same_experts


def _unread_keys(info: ModelInfo, opened: Any) -> list[str]:
    """The likely causes of a gap: keys that mlx-lm lacks, of those that seem to have an effect."""
    text = info.config().get_text_config()
    defaults = type(text)().to_dict() | dict.fromkeys(miniature.POSITIONS)
    return [
        key
        for key, value in text.to_dict().items()
        if value != defaults.get(key, value)
        and not hasattr(getattr(opened, "args", None), key)
        and not _NO_EFFECT.fullmatch(key)
    ]
