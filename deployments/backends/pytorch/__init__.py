"""The torch backend: stock transformers models on CUDA, MPS or the CPU.

This module is its declaration, and loads no engine. Start reading at `engine.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from deployments.backends.base import Backend, EngineSpec, require
from deployments.backends.capabilities import Capabilities
from rollgraph.protocol.options import Strict
from rollgraph.types import LogprobsMode


class Options(Strict):
    """A torch pool's `engine` options."""

    devices: ClassVar[int] = 1

    device: str | None = None
    cache_gb: float | None = Field(None, gt=0)
    cache_share: float | None = Field(None, gt=0, lt=1)
    quantization: Literal["4bit", "8bit"] | None = None
    kernels: bool = True
    max_batch_tokens: int = Field(1024, ge=1)
    max_draft_sequences: int | None = Field(None, ge=0)
    threads: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.cache_gb and self.cache_share:
            raise ValueError("cache_share: cannot go with cache_gb")
        return self

    @property
    def approximate(self) -> bool:
        return self.quantization is not None

    def capabilities(self, logprobs_mode: LogprobsMode, gpus: float) -> Capabilities:
        return Capabilities()

    def engine(self) -> Callable[[EngineSpec], Backend]:
        """Imports the engine, which takes seconds."""
        if self.quantization:
            require("bitsandbytes", extra="quantized")
        from deployments.backends.pytorch.start import start

        return partial(start, options=self)
