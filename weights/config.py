"""The section of the config that the weights actor reads. `deployments.config` has the rest."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rollgraph.protocol.options import Strict
from weights.api import Refusal


def _not_empty(path: object) -> object:
    if path == "":  # `Path` would take it for the working folder
        raise ValueError("must not be empty")
    return path


Folder = Annotated[Path, BeforeValidator(_not_empty)]


class ImageConfig(Strict):
    """The key `images`."""

    hosts: list[str] = Field(default_factory=list)
    max_mb: float = Field(20, gt=0)
    max_megapixels: float = Field(25, gt=0)
    max_count: int = Field(32, ge=1)
    max_session_mb: float = Field(2048, gt=0)
    splitting: bool | None = None
    longest_edge: int | None = Field(None, ge=1)
    max_pixels: int | None = Field(None, ge=1)

    @property
    def processor_options(self) -> dict[str, Any]:
        size = self.longest_edge and {"longest_edge": self.longest_edge}
        options = {
            "do_image_splitting": self.splitting,
            "size": size,
            "max_pixels": self.max_pixels,
        }
        return {name: value for name, value in options.items() if value is not None}


class CollectiveConfig(Strict):
    """The key `collective`. The addresses are those of the trainers that may be joined."""

    addresses: list[Annotated[str, Field(pattern=r"^[\w.:\[\]-]+:\d+$")]] = Field(
        default_factory=list
    )
    lora_alpha: float | None = Field(None, gt=0)
    device: str | None = Field(None, pattern=r"^(cpu|cuda(:\d+)?)$")


class WeightsConfig(Strict):
    """The keys about the base model and its versions."""

    model: str = Field(min_length=1)
    revision: str | None = None
    trust_remote_code: bool = False
    max_model_len: int | None = Field(None, ge=2)
    images: ImageConfig = ImageConfig()
    adapter: str | None = None
    adapters: list[Annotated[str, Field(pattern=r"^[^+@]{1,199}$")]] = Field(default_factory=list)
    max_adapter_mb: float = Field(8192, gt=0)
    state_dir: Folder = Path(".rollgraph")
    resume: bool | None = None
    keep_versions: int = Field(8, ge=1)
    keep_gb: float = Field(64, gt=0)
    whole_copy_every: int = Field(32, ge=1)
    weights_dir: Folder | None = None
    collective: CollectiveConfig = CollectiveConfig()

    @property
    def max_adapter_bytes(self) -> int:
        return int(self.max_adapter_mb * 2**20)


class Settings(WeightsConfig):
    """Those keys with their paths made absolute, and what one start of the graph adds to them."""

    run: str  # differs each time that the graph is deployed
    working_dir: Path  # where relative paths start
    source: str  # the folder, file or hub id that `model` stands for
    adapter_sources: dict[str, str]  # the same for each of `adapters`, by its policy
    refusals: dict[str, Refusal]  # by pool
    own_copies: list[str]  # pools that full weights would not reach
    unversioned: bool  # a trainer changes the weights, and does not say when
