"""What every part of the graph must agree on about the base model."""

import contextlib
import copy
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollgraph.errors import UnknownVersion
from rollgraph.protocol.experts import Experts
from rollgraph.protocol.folders import INDEX_FILE, WEIGHTS_FILE, weights_files
from rollgraph.protocol.model_class import auto_class


class SetupError(Exception):
    """The config asks for something that cannot work; trying again will not help."""


def cache_folder() -> Path:
    """For files that are made from a model's own, and can be made again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollgraph"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _without_shards(folder: Path) -> Path:
    """A folder of links to all but the index and its shards, which vLLM and MLX would load."""
    kept = sorted(
        file
        for file in folder.absolute().iterdir()
        if file.name == WEIGHTS_FILE or not file.name.endswith((".safetensors", INDEX_FILE))
    )
    links = cache_folder() / f"links-{hashlib.sha256(repr(kept).encode()).hexdigest()[:32]}"
    links.mkdir(exist_ok=True)
    for file in kept:
        with contextlib.suppress(FileExistsError):
            (links / file.name).symlink_to(file)
    return links


class Gguf(NamedTuple):
    source: str
    revision: str | None
    file: Path  # on the node that described it


@dataclass(frozen=True)
class ModelInfo:
    name: str  # as configured: what callers say
    source: str  # a hub id, or an absolute folder
    revision: str | None  # the exact commit, so that every node loads the same files
    fingerprint: str  # of the weights files
    family: str  # its config's `model_type`
    quantized: bool
    vocab_size: int
    layers: int
    width: int
    max_model_len: int
    end_token_ids: frozenset[int]
    tokenizer_json: str = field(repr=False)
    special_tokens: dict[str, str] = field(default_factory=dict)  # by role, such as `eos_token`
    trust_remote_code: bool = False
    remote_model: bool = False  # the trusted code has the model's own class
    multimodal: bool = False  # the checkpoint has towers beside its text model
    vision: bool = False  # prompts may have images
    image_options: dict[str, Any] = field(default_factory=dict)  # for its processor
    experts: Experts | None = None  # if it is a mixture of experts
    gguf: Gguf | None = None  # then `source` has only its config and its tokenizer

    def folder(self) -> Path:
        """With the weights that transformers loads, and no others. They are fetched if need be."""
        folder = self._download(self.revision) if self.revision else Path(self.source)
        stale = (folder / INDEX_FILE).exists() or any(folder.glob("model-*.safetensors"))
        if stale and (folder / WEIGHTS_FILE).exists():
            return _without_shards(folder)
        return folder

    def _download(self, commit: str) -> Path:
        from weights.model import hub_files

        try:
            folder = hub_files.metadata_folder(self.source, commit, self.trust_remote_code)
            single = hub_files.is_there(self.source, commit, WEIGHTS_FILE)
            files = [WEIGHTS_FILE] if single else weights_files(folder)
            hub_files.fetch_weights(self.source, commit, files)
        except Exception as error:
            if refusal := hub_files.refusal(self.name, error):
                raise SetupError(refusal) from error
            raise
        return folder

    def refuse_gguf(self, backend: str) -> None:
        if self.gguf:
            raise SetupError(f"the {backend} backend does not run a GGUF file: use tinygrad")

    def refuse_remote_model(self, backend: str) -> None:
        self.refuse_gguf(backend)
        if self.remote_model:
            raise SetupError(
                f"the {backend} backend does not run a model's own code: "
                "use vllm, or turn trust_remote_code off if transformers knows the model"
            )

    def auto_class(self) -> Any:
        """transformers' class for loading it."""
        return auto_class(self.multimodal)

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(
            self.source, revision=self.revision, trust_remote_code=self.trust_remote_code
        )

    def without_weights(self, config: Any) -> Any:
        """transformers' model, with shapes but no values."""
        import torch

        with torch.device("meta"):
            # Any other type would be torch's default for a moment, on an engine's thread too.
            return self.auto_class().from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=self.trust_remote_code
            )

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise UnknownVersion(f"this graph serves {self.name!r}, not {name!r}", "model")
