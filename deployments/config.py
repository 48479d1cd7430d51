"""The `args` of serve_config.yaml. docs/reference/config.md describes each key."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, ValidationError, field_validator, model_validator

from deployments.backends import AUTO, BACKENDS, EngineOptions
from deployments.backends.base import Dtype, Sharing
from rollgraph.protocol.options import Strict, UnknownKey, invalid
from rollgraph.types import LogprobsMode
from weights.config import WeightsConfig
from weights.model import gguf
from weights.model.info import SetupError

ToolFormatName = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v4", "deepseek_v41", "gemma4", "glm45",
    "glm47", "gpt_oss", "lfm2", "llama", "mistral", "mistral_list", "olmo3", "qwen", "qwen_tags",
]  # fmt: skip

# The keys of an entry of `models`: those that start from the graph's values, and those that do not.
INHERITED = (
    *("dtype", "logprobs_mode", "resume", "keep_versions", "keep_gb", "whole_copy_every"),
    *("allow_approximate", "images", "record_rollouts"),
)
OWN = (
    *("model", "revision", "trust_remote_code", "max_model_len", "chat_template"),
    *("chat_template_kwargs", "tool_format", "reasoning_content", "adapter", "adapters"),
    *("steering_datasets", "pools"),
)


class PoolConfig(Strict):
    """An entry of `pools`: replicas that are alike."""

    name: str = Field("main", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")
    backend: str = "auto"
    model: str | None = Field(None, min_length=1)
    replicas: int | None = Field(None, ge=1)
    min_replicas: int | None = Field(None, ge=0)
    max_replicas: int | None = Field(None, ge=1)
    upscale_delay_s: float = Field(5, ge=0)
    downscale_delay_s: float = Field(300, ge=0)
    num_cpus: float | None = Field(None, ge=0)
    num_gpus: float | None = Field(None, ge=0)
    resources: dict[str, float] = Field(default_factory=dict)
    label_selector: dict[str, str] = Field(default_factory=dict)
    runtime_env: dict[str, Any] = Field(default_factory=dict)
    max_sequences: int | None = Field(None, ge=1)
    engine: dict[str, Any] = Field(default_factory=dict)
    shards: int = Field(1, ge=1)
    shared_weights: Sharing | None = None
    bridge_file: str | None = Field(None, min_length=1)

    @field_validator("backend")
    @classmethod
    def _known_backend(cls, backend: str) -> str:
        if backend not in ("auto", *BACKENDS):
            raise ValueError(f"must be auto or one of {', '.join(BACKENDS)}, not {backend!r}")
        return backend

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.replicas and (self.min_replicas, self.max_replicas) != (None, None):
            raise ValueError("set replicas, or min_replicas and max_replicas, not both")
        if self.bounds[0] > self.bounds[1]:
            raise ValueError("min_replicas is above max_replicas")
        if self.engine and self.backend == "auto":
            raise ValueError("engine options belong to one backend: name it in `backend`")
        if self.shards > 1 and self.backend != "mlx":
            raise ValueError("shards needs backend: mlx; vLLM has engine.pipeline_parallel_size")
        if self.shared_weights and (self.backend != "torch" or self.bounds != (1, 1) or self.model):
            raise ValueError(
                "shared_weights needs backend: torch, one replica and the graph's model"
            )
        if self.shared_weights and self.engine.get("quantization"):
            raise ValueError("shared_weights cannot go with engine.quantization")
        if self.bridge_file and self.shared_weights != "unannounced":
            raise ValueError("bridge_file goes with shared_weights: unannounced")
        if self.devices > 1 and self.num_gpus not in (None, 0, self.devices):
            raise ValueError(f"its parallel sizes call for num_gpus: {self.devices}")
        return self

    @property
    def bounds(self) -> tuple[int, int]:
        least = self.replicas or (1 if self.min_replicas is None else self.min_replicas)
        return least, self.max_replicas or max(1, least)

    def on_demand(self, idle_s: float) -> "PoolConfig":
        """With no replica until there is work, nor after `idle_s`, unless it says otherwise."""
        changes = {
            "replicas": None,
            "min_replicas": self.min_replicas or 0,
            "max_replicas": self.bounds[1],
        }
        if "downscale_delay_s" in self.model_fields_set:
            idle_s = self.downscale_delay_s
        return self.model_copy(update={**changes, "downscale_delay_s": idle_s})

    def candidates(self) -> dict[str, EngineOptions]:
        """The backends that a replica might run, each with its options."""
        names = AUTO if self.backend == "auto" else (self.backend,)
        try:
            return {name: BACKENDS[name].model_validate(self.engine) for name in names}
        except ValidationError as error:
            raise ValueError(f"engine.{invalid(error)}") from None

    @property
    def devices(self) -> int:
        """Of one replica: more than one under vLLM's tensor or pipeline parallelism."""
        return max(options.devices for options in self.candidates().values())

    @property
    def approximate(self) -> bool | None:
        """None if that depends on its own copy of the model."""
        if any(options.approximate for options in self.candidates().values()):
            return True
        return None if self.model else False


class RecordingConfig(Strict):
    """The key `record_rollouts`."""

    share: float = Field(1, gt=0, le=1)
    max_bytes: ByteSize = Field(ByteSize(10**9), ge=10**5)


class GraphConfig(WeightsConfig):
    """All the keys. A new one is declared here or in `WeightsConfig`, and nowhere else."""

    dtype: Dtype = "auto"
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tool_format: ToolFormatName = "auto"
    reasoning_content: bool | Literal["auto"] = False
    logprobs_mode: LogprobsMode = "processed"
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    allow_approximate: bool = False
    steering_datasets: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    reply_cache: int = Field(0, ge=0)
    adapter_roots: list[Path] = Field([Path(".")])
    allowed_hosts: list[str] = Field(default_factory=list)
    ingress_replicas: int = Field(1, ge=1, le=64)
    move_stragglers: bool = True
    queue_timeout_s: float = Field(600, gt=0)
    hang_timeout_s: float = Field(120, gt=0)
    max_body_mb: float = Field(512, gt=0)
    max_prompts: int = Field(65_536, ge=1)
    max_n: int = Field(4096, ge=1)
    max_queued: int = Field(524_288, ge=1)
    max_sessions: int = Field(65_536, ge=1)
    max_session_tokens: int = Field(100_000_000, ge=1)
    keep_reasoning: bool = False
    session_ttl_s: float = Field(3600, gt=0)
    pools: Sequence[PoolConfig] = Field([PoolConfig()], min_length=1)
    models: list[str | dict[str, Any]] = Field(default_factory=list)
    idle_s: float = Field(300, ge=0)
    record_rollouts: RecordingConfig | None = None

    def listed_configs(self) -> list["GraphConfig"]:
        """A whole config for each of `models`."""
        shared = self.model_dump(exclude={*OWN, "models", "weights_dir", "collective"})
        configs = []
        for index, entry in enumerate(self.models):
            own = {"model": entry} if isinstance(entry, str) else entry
            if strays := own.keys() - (known := {*OWN, *INHERITED, "idle_s"}):
                raise ValueError(f"models.{index}.{min(strays)}: {UnknownKey(min(strays), known)}")
            try:
                config = GraphConfig.model_validate(shared | own)
            except ValidationError as error:
                raise ValueError(f"models.{index}.{invalid(error)}") from None
            pools = [pool.on_demand(config.idle_s) for pool in config.pools]
            configs.append(config.model_copy(update={"pools": pools}))
        return configs

    def backend_of(self, pool: PoolConfig) -> PoolConfig:
        """With `auto` settled, if its model is a GGUF file."""
        if pool.backend == "auto" and gguf.is_named(pool.model or self.model):
            return pool.model_copy(update={"backend": "tinygrad"})
        return pool

    @model_validator(mode="after")
    def _distinct_models(self) -> Self:
        listed = self.listed_configs()
        names = [self.model, *(config.model for config in listed)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"models: {twice[0]!r} is there twice")
        if any(pool.shared_weights for config in listed for pool in config.pools):
            raise ValueError("models: only the default model's pool can have shared_weights")
        return self

    @field_validator("record_rollouts", mode="before")
    @classmethod
    def _on_or_off(cls, given: object) -> object:
        if isinstance(given, bool):
            return {} if given else None
        if given is not None and not isinstance(given, Mapping | RecordingConfig):
            raise ValueError("must be true, false, or a mapping with share and max_bytes")
        return given

    @field_validator("pools")
    @classmethod
    def _distinct_names(cls, pools: Sequence[PoolConfig]) -> Sequence[PoolConfig]:
        names = [pool.name for pool in pools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two pools have the name {twice[0]!r}")
        return pools

    @model_validator(mode="after")
    def _one_sharing_pool(self) -> Self:
        modes = [pool.shared_weights for pool in self.pools if pool.shared_weights]
        if len(modes) > 1:
            raise ValueError("only one pool can have shared_weights")
        others = (
            self.adapter,
            self.adapters,
            self.weights_dir,
            self.collective.addresses,
            self.reply_cache,
        )
        if "unannounced" in modes and (len(self.pools) > 1 or any(others)):
            raise ValueError(
                "shared_weights: unannounced makes no versions, so it cannot go with another pool, "
                "adapter, adapters, weights_dir, collective or reply_cache"
            )
        return self

    @model_validator(mode="after")
    def _not_mixed_by_mistake(self) -> Self:
        names = {pool.approximate: pool.name for pool in self.pools}
        if True in names and False in names and not self.allow_approximate:
            raise ValueError(
                f"pool {names[True]!r} is approximate and pool {names[False]!r} is exact; "
                "to mix them, set allow_approximate: true"
            )
        return self


def load(args: Mapping[str, Any]) -> GraphConfig:
    try:
        return GraphConfig.model_validate(args)
    except ValidationError as error:
        raise SetupError(f"config: {invalid(error)}") from None
