"""tinygrad's transformer, run block by block: its own `generate` gives no logits."""

import itertools
import os
import platform
import shutil
from typing import Any

import numpy as np
from tinygrad import Tensor, TinyJit, UOp
from tinygrad.helpers import DEV
from tinygrad.llm.gguf import gguf_load
from tinygrad.llm.model import Transformer
from transformers.integrations.gguf import read_gguf_metadata

from deployments.backends.base import EngineSpec
from deployments.backends.tinygrad import Options
from rollgraph.protocol.tensors import Array
from weights.model.info import SetupError

CHUNK = 16  # prompt tokens a pass. Each shape is compiled, so there are only this one and 1.


class Model:
    """It has one sequence's cache."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        if (gguf := spec.model.gguf) is None:
            raise SetupError(
                f"the tinygrad backend needs a GGUF file, and {spec.model.name!r} is none"
            )
        if spec.dtype not in ("auto", "float32"):
            raise SetupError(f"the tinygrad backend computes in float32, not dtype {spec.dtype}")
        _pick_device(options.device, spec.gpus)
        os.environ["HALF"] = "0"  # or it rounds every weight to float16
        self._context = spec.model.max_model_len
        self._model: Any = Transformer.from_gguf(gguf.file, self._context, options.dequantize)[0]
        if "rope_freqs.weight" in read_gguf_metadata(str(gguf.file))[1]:
            self._scale_rotation(gguf_load(gguf.file)[1]["rope_freqs.weight"].numpy())
        self._start = UOp.variable("start", 0, self._context - 1)
        self._chunk_start = UOp.variable("chunk_start", 0, max(0, self._context - CHUNK))
        self._passes = {size: TinyJit(self._blocks) for size in (1, CHUNK)}
        self._head = TinyJit(lambda x: self._model.output(x).realize())
        for _, count in itertools.product(
            range(2), (1, CHUNK)
        ):  # compile before it counts as ready
            self.logits(self.run([0] * count, 0)[-1])

    def run(self, tokens: list[int], start: int) -> Array:
        """Compute the first of `tokens`, or a chunk of them. Returns their hidden states."""
        size = CHUNK if len(tokens) > 2 and start + CHUNK <= self._context else 1
        own = tokens[:size]  # padding comes after them, and later tokens overwrite its keys
        padded = Tensor(np.array([own + [0] * (size - len(own))], np.int32))
        at = (self._start if size == 1 else self._chunk_start).bind(start)
        hidden: Array = self._passes[size](padded, at).numpy()[0, : len(own)]
        return hidden

    def logits(self, hidden: Array) -> Array:
        row: Array = self._head(Tensor(hidden[None].copy())).numpy()[0]
        return row

    def _blocks(self, tokens: Tensor, start: UOp) -> Tensor:
        x: Tensor = self._model.token_embd(tokens).float()
        for block in self._model.blk:
            x = block(x, start)
        # A jitted pass that ended with a block would return its first result for ever.
        normed: Tensor = self._model.output_norm(x).realize()
        return normed

    def _scale_rotation(self, divisors: Array) -> None:
        """Llama 3's. tinygrad passes over them, which makes its logprobs wrong."""
        config = self._model.blk[0].config
        speeds = (
            config.rope_theta ** -(np.arange(0, config.rope_dim, 2) / config.rope_dim) / divisors
        )
        angles = np.outer(np.arange(self._context), speeds)
        table = Tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)).realize()
        for block in self._model.blk:
            block._init_state(Tensor.empty(1, 1, 1))
            block.freqs_cis = table


def _pick_device(name: str | None, gpus: float) -> None:
    # Left alone it takes any GPU, even one that Ray has given to another replica.
    if (
        name := name
        or os.environ.get("DEV")
        or (None if gpus or platform.system() == "Darwin" else "CPU")
    ):
        DEV.value = name
    if name == "CPU" and not shutil.which(os.environ.get("CC", "clang")):
        raise SetupError("on the CPU, tinygrad needs clang on this node")
