"""The tinygrad backend, for GGUF files. This module is its declaration, and loads no engine."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from pydantic import Field

from deployments.backends.base import Backend, EngineSpec, require
from deployments.backends.capabilities import Capabilities
from rollgraph.protocol.options import Strict
from rollgraph.types import LogprobsMode


class Options(Strict):
    """A tinygrad pool's `engine` options."""

    devices: ClassVar[int] = 1
    approximate: ClassVar[bool] = False

    device: str | None = Field(None, min_length=1)
    dequantize: bool = True

    def capabilities(self, logprobs_mode: LogprobsMode, gpus: float) -> Capabilities:
        return Capabilities(
            watches_attention=False,
            steers=False,
            takes_weights=False,
            adapts_experts=False,
            adapts_routers=False,
            adapts_embeddings=False,
            adapts_head=False,
            adapts_kv_b_proj=False,
            adapts_towers=False,
            takes_saved_rows=False,
        )

    def engine(self) -> Callable[[EngineSpec], Backend]:
        """Imports the engine, which takes seconds."""
        require("tinygrad", extra="tinygrad")
        from deployments.backends.tinygrad.engine import TinygradBackend

        return partial(TinygradBackend, options=self)
