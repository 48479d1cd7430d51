"""What every part of the graph must agree on about the base model."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollgraph._checkpoints import INDEX_FILE, WEIGHTS_FILE
from rollgraph.errors import UnknownVersion


class SetupError(Exception):
    """The config asks for something that cannot work; trying again will not help."""


def metadata_files(with_code: bool) -> list[str]:
    """Patterns for a model's config, tokenizer and processor."""
    return ["*.json", "*.txt", "*.jinja", "*.model", *(["*.py"] if with_code else [])]


def weights_files(folder: Path) -> list[str]:
    if (folder / INDEX_FILE).exists():
        return sorted(set(json.loads((folder / INDEX_FILE).read_text())["weight_map"].values()))
    return [WEIGHTS_FILE]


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
    quantized: bool
    vocab_size: int
    layers: int
    width: int
    max_model_len: int
    end_token_ids: frozenset[int]
    tokenizer_json: str = field(repr=False)
    trust_remote_code: bool = False
    remote_model: bool = False  # the trusted code has the model's own class
    vision: bool = False
    image_options: dict[str, Any] = field(default_factory=dict)  # for its processor
    gguf: Gguf | None = None  # then `source` has only its config and its tokenizer

    def folder(self) -> Path:
        """With the weights in it, which are downloaded if need be."""
        if not self.revision:
            return Path(self.source)
        from huggingface_hub import hf_hub_download, snapshot_download

        def fetch(files: list[str]) -> Path:
            return Path(
                snapshot_download(self.source, revision=self.revision, allow_patterns=files)
            )

        folder = fetch(metadata_files(self.trust_remote_code))
        fetch(files := weights_files(folder))
        for file in files:  # with no listing from the hub, `fetch` settles for what is cached
            hf_hub_download(self.source, file, revision=self.revision)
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
        import transformers

        return (
            transformers.AutoModelForImageTextToText
            if self.vision
            else transformers.AutoModelForCausalLM
        )

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise UnknownVersion(f"this graph serves {self.name!r}, not {name!r}", "model")
