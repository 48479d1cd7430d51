"""The sizes at which speed is measured, and a random checkpoint of such a size."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graphs.check.report import GB, Finding, Machine
from rollgraph.protocol.folders import WEIGHTS_FILE
from weights.model.info import ModelInfo

HEAD_WIDTH = 128
KV_HEADS = 8
STEPS = 64  # that are timed, at most
SPARE_BYTES = 6 << 30  # on a GPU or a Mac, besides the weights and the cache


@dataclass(frozen=True)
class Shape:
    """A dense Qwen3 model, and the batch that it decodes."""

    name: str
    layers: int
    width: int
    inner_width: int
    heads: int
    sequences: int
    context: int
    vocab_size: int = 151936
    tied: bool = True

    @property
    def max_tokens(self) -> int:
        """The first sequences decode while the others are prefilled, and must last to the end."""
        return self.sequences * self.context // 500 + self.sequences + 2 * STEPS

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * HEAD_WIDTH, KV_HEADS * HEAD_WIDTH
        layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "self_attn.q_norm": (HEAD_WIDTH,),
            "self_attn.k_norm": (HEAD_WIDTH,),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.inner_width, self.width),
            "mlp.up_proj": (self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
        }
        table = self.vocab_size, self.width
        return {
            "model.embed_tokens": table,
            **{f"model.layers.{n}.{k}": v for n in range(self.layers) for k, v in layer.items()},
            "model.norm": (self.width,),
            **({} if self.tied else {"lm_head": table}),
        }

    @property
    def weight_bytes(self) -> int:
        """In 16 bits, as the checkpoint has them."""
        return 2 * sum(map(math.prod, self.tensors.values()))

    def cache_bytes(self, length: float, dtype: str) -> int:
        """The keys and values of all the sequences, when each has `length` tokens."""
        values = self.sequences * length * self.layers * 2 * KV_HEADS * HEAD_WIDTH
        return int(values * (4 if dtype == "float32" else 2))

    def step_bytes(self, length: float, dtype: str) -> int:
        """The least that a step reads: the cache, and the weights but for the embeddings."""
        unread = 0 if self.tied else 2 * self.vocab_size * self.width
        return self.weight_bytes - unread + self.cache_bytes(length, dtype)


@dataclass(frozen=True)
class Track:
    """What every engine's speed is measured on."""

    shape: Shape
    model: ModelInfo
    machine: Machine
    bytes_per_s: float

    def limit(self, dtype: str) -> Finding:
        shape, limit = self.shape, self._most_tokens_per_s(self.shape.context, dtype)
        detail = (
            f"{self.bytes_per_s / GB:,.0f} GB/s limits {shape.sequences} sequences of "
            f"{shape.context:,} tokens to {limit:,.0f} tokens/s"
        )
        figures = {"bytes_per_s": self.bytes_per_s, "limit": limit, "sequences": shape.sequences}
        return Finding("bandwidth", "ok", detail, figures | {"context": shape.context})

    def finding(self, check: str, dtype: str, tokens_per_s: float, length: float) -> Finding:
        """`length` is the sequences' mean while they were timed."""
        limit = self._most_tokens_per_s(length, dtype)
        detail = f"{tokens_per_s:,.1f} tokens/s, {tokens_per_s / limit:.0%} of the limit"
        figures = {"tokens_per_s": tokens_per_s, "limit": limit, "context": length}
        return Finding(check, "ok", detail, figures)

    def _most_tokens_per_s(self, length: float, dtype: str) -> float:
        return self.shape.sequences * self.bytes_per_s / self.shape.step_bytes(length, dtype)


# The largest first.
ON_ACCELERATORS = (
    Shape("Qwen3-8B", 36, 4096, 12288, 32, sequences=64, context=2000, tied=False),
    Shape("Qwen3-1.7B", 28, 2048, 6144, 16, sequences=32, context=1000),
    Shape("Qwen3-0.6B", 28, 1024, 3072, 16, sequences=16, context=500),
)
ON_A_CPU = Shape("Qwen3-0.6B", 28, 1024, 3072, 16, sequences=4, context=32)
SMALL = Shape("small", 4, 512, 2048, 8, sequences=4, context=16, vocab_size=32768)


def largest_that_fits(machine: Machine) -> Shape:
    if machine.device == "cpu":
        return ON_A_CPU if machine.memory_bytes > 8 * ON_A_CPU.weight_bytes else SMALL
    for shape in ON_ACCELERATORS if machine.device == "cuda" else ON_ACCELERATORS[1:]:
        cache = shape.cache_bytes(shape.context + shape.max_tokens, machine.half)
        # The host holds the checkpoint, and vLLM keeps a copy there while it sleeps.
        on_host = 2 * shape.weight_bytes + SPARE_BYTES < machine.host_memory_bytes
        if on_host and shape.weight_bytes + cache + SPARE_BYTES < 0.9 * machine.memory_bytes:
            return shape
    return SMALL


@contextlib.contextmanager
def weights_in_memory(folder: Path) -> Iterator[None]:
    """On Linux, the folder's weights file is then a link to memory, and never reaches a disk."""
    if not hasattr(os, "memfd_create"):
        yield
        return
    with open(os.memfd_create("rollgraph-check"), "rb") as memory:
        (folder / WEIGHTS_FILE).symlink_to(f"/proc/{os.getpid()}/fd/{memory.fileno()}")
        yield
