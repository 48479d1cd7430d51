"""The config, as the deployments take it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from deployments.backends.base import Dtype, Sharing
from deployments.backends.capabilities import Capabilities
from rollgraph.protocol.options import Strict
from rollgraph.types import LogprobsMode

ToolFormatName = Literal["auto", "qwen", "llama", "deepseek_v3", "deepseek_v31"]


class ImageSettings(Strict):
    hosts: list[str] = Field(default_factory=list)
    max_mb: float = Field(20, gt=0)
    max_megapixels: float = Field(25, gt=0)
    max_count: int = Field(32, ge=1)
    splitting: bool | None = None
    longest_edge: int | None = Field(None, ge=1)

    @property
    def processor_options(self) -> dict[str, Any]:
        size = self.longest_edge and {"longest_edge": self.longest_edge}
        options = {"do_image_splitting": self.splitting, "size": size}
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class SharingSettings:
    mode: Sharing
    file: str | None
    base: Path  # of relative paths
    run: str  # differs each time that the graph is deployed


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    name: str
    backend: str
    model: str | None = None  # its own copy
    approximate: bool | None = False  # None until a replica has seen its copy
    engine: dict[str, Any] = field(default_factory=dict)
    capabilities: dict[str, Capabilities]  # by backend: an `auto` pool may turn out to be any
    max_sequences: int
    min_replicas: int
    max_replicas: int
    resources: dict[str, float] = field(default_factory=dict)  # of one replica, or of each shard
    label_selector: dict[str, str] = field(default_factory=dict)
    cpus: int | None = None  # None: a share of the node's
    dtype: Dtype = "auto"
    shards: int = 1
    sharing: SharingSettings | None = None
    suffix: str = ""  # of its model's deployments

    @property
    def deployment(self) -> str:
        return f"pool-{self.name}{self.suffix}"


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_mb: float
    max_adapter_mb: float
    max_prompts: int
    max_n: int
    max_queued: int
    max_sessions: int
    max_session_tokens: int
    session_ttl_s: float
    reply_cache: int


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    pools: list[PoolSettings]
    limits: Limits
    logprobs_mode: LogprobsMode
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    trust_remote_code: bool
    allow_approximate: bool
    move_stragglers: bool
    queue_timeout_s: float
    hang_timeout_s: float
    images: ImageSettings
    adapters: list[str]
    steering_datasets: dict[str, str]  # each name's source
    listed: str | None  # its model's name, if that is one of the config's `models`
    models: list[str]  # all of those
    run: str  # differs each time that the graph is deployed

    @property
    def sharing(self) -> Sharing | None:
        return next((pool.sharing.mode for pool in self.pools if pool.sharing), None)


@dataclass(frozen=True, kw_only=True)
class IngressSettings:
    limits: Limits
    run: str  # differs each time that the graph is deployed
    base: Path  # of relative paths
    adapter_roots: list[Path]
    allowed_hosts: list[str]
    key_digests: dict[str, bytes]  # by environment variable
    dtype: Dtype
    has_gpus: bool
    sharing: Sharing | None
    logprobs_mode: LogprobsMode
    return_sampling_mask: bool
    tool_format: ToolFormatName
    reasoning_content: bool
    chat_template_kwargs: dict[str, Any]
    models: dict[str, "IngressSettings"]
