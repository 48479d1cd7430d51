"""The MLX backend, for Apple nodes. This module is its declaration, and loads no engine."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from pydantic import Field

from deployments.backends.base import Backend, EngineSpec, require
from deployments.backends.capabilities import Capabilities
from rollgraph.protocol.options import Strict
from rollgraph.types import LogprobsMode


class Options(Strict):
    """An MLX pool's `engine` options."""

    devices: ClassVar[int] = 1

    max_kv_size: int | None = Field(None, ge=2)
    cache_gb: float | None = Field(None, gt=0)
    cache_limit_gb: float | None = Field(None, ge=0)
    prompt_cache_gb: float = Field(1, ge=0)
    prefill_step_size: int = Field(512, ge=1)

    @property
    def approximate(self) -> bool:
        return self.max_kv_size is not None

    def capabilities(self, logprobs_mode: LogprobsMode, gpus: float) -> Capabilities:
        return Capabilities(watches_attention=False, steers=False, adapts_towers=False)

    def engine(self) -> Callable[[EngineSpec], Backend]:
        """Imports the engine, which takes seconds."""
        require("mlx_lm", extra="mlx")
        from deployments.backends.mlx.engine import MlxBackend

        return partial(MlxBackend, options=self)
