"""Compiles tinygrad's transformer for one token and for a chunk."""

import os
import platform
import shutil

import numpy as np
import torch
from tinygrad import Device, Tensor, TinyJit, UOp
from tinygrad.helpers import DEV

from deployments.backends.base import EngineSpec
from deployments.backends.proof import Unproven
from deployments.backends.pytorch.device import context_bytes, free_bytes
from deployments.backends.tinygrad import Options
from deployments.backends.tinygrad.private_api import Blocks
from rollgraph.process import progress
from rollgraph.protocol.tensors import Array
from weights.model.info import SetupError

CHUNK = 16  # prompt tokens a pass. Each shape is compiled, so there are only this one and 1.


class Model:
    """Owns the compiled passes, and the cache of one sequence."""

    def __init__(self, spec: EngineSpec, options: Options, context: int | None = None) -> None:
        """`context` is that of an earlier load. The first load finds it."""
        if (gguf := spec.model.gguf) is None:
            raise SetupError(
                f"the tinygrad backend needs a GGUF file, and {spec.model.name!r} is none"
            )
        if spec.dtype not in ("auto", "float32"):
            raise SetupError(f"the tinygrad backend computes in float32, not dtype {spec.dtype}")
        _pick_device(options.device, spec.gpus)
        os.environ["HALF"] = "0"  # or it rounds every weight to float16
        self.device = str(Device.DEFAULT).lower()
        self.context = context or _longest_context(spec)
        blocks = Blocks(gguf.file, self.context, options.dequantize)
        if blocks.unused:
            cause = f"tinygrad has no place for its tensor {min(blocks.unused)}"
            raise Unproven(f"the tinygrad backend cannot serve {spec.model.name!r}: {cause}")
        self._start = UOp.variable("start", 0, self.context - 1)
        self._chunk_start = UOp.variable("chunk_start", 0, max(0, self.context - CHUNK))
        self._passes = {size: TinyJit(blocks.hidden_states) for size in (1, CHUNK)}
        self._head = TinyJit(blocks.logits)
        progress.say("compiling its kernels")
        # Compile both passes before the replica counts as ready. TinyJit needs two calls of each.
        for count in (1, CHUNK, 1, CHUNK):
            self.logits(self.run([0] * count, 0)[-1])

    def run(self, tokens: list[int], start: int) -> Array:
        """Compute the first of `tokens`, or a chunk of them. Returns their hidden states."""
        size = CHUNK if len(tokens) > 2 and start + CHUNK <= self.context else 1
        own = tokens[:size]  # padding comes after them, and later tokens overwrite its keys
        padded = Tensor(np.array([own + [0] * (size - len(own))], np.int32))
        at = (self._start if size == 1 else self._chunk_start).bind(start)
        hidden: Array = self._passes[size](padded, at).numpy()[0, : len(own)]
        return hidden

    def logits(self, hidden: Array) -> Array:
        row: Array = self._head(Tensor(hidden[None].copy())).numpy()[0]
        return row


def _longest_context(spec: EngineSpec) -> int:
    """tinygrad reserves the float32 keys and values of a whole context."""
    config = spec.model.config()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * spec.model.layers * config.num_key_value_heads * head * 4
    free = free_bytes(torch.device("cuda" if spec.gpus and torch.cuda.is_available() else "cpu"))
    return spec.context_within(context_bytes(free, spec) // token_bytes, "free some memory")


def _pick_device(name: str | None, gpus: float) -> None:
    # Left alone it takes any GPU, even one that Ray has given to another replica.
    default = None if gpus or platform.system() == "Darwin" else "CPU"
    if name := name or os.environ.get("DEV") or default:
        DEV.value = name
    if name == "CPU" and not shutil.which(os.environ.get("CC", "clang")):
        raise SetupError("on the CPU, tinygrad needs clang on this node")
