"""Finds the base model and describes it, without loading its weights."""

import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rollgraph.protocol.experts import experts_of
from rollgraph.protocol.folders import INDEX_FILE, WEIGHTS_FILE, shards
from rollgraph.protocol.model_class import is_multimodal
from weights import private_api
from weights.model import gguf, hub_files, vision
from weights.model.info import Gguf, ModelInfo, SetupError


def describe(
    name: str, source: str, revision: str | None, max_model_len: int | None, trusted: bool = False
) -> ModelInfo:
    """Code that comes with the model runs only if it is `trusted`."""
    packed = Gguf(source, revision, gguf.find(source, revision)) if gguf.is_named(source) else None
    if packed:
        digest = _sha256(packed.file)
        source, revision = str(gguf.unpack_metadata(packed.file, digest)), None
    folder = _metadata_folder(name, source, revision, trusted)
    revision = None if Path(source).is_dir() else folder.name
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trusted, mistral_format=False
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise SetupError(
                f"model {name!r} has code of its own, which runs only with trust_remote_code: true"
            ) from error
        raise SetupError(f"model {name!r} cannot be read: {_first_line(error)}") from error
    remote_model = trusted and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    multimodal = not remote_model and is_multimodal(config)
    if not (private_api.is_causal(config.model_type) or multimodal or remote_model):
        raise SetupError(f"model {name!r} is a {config.model_type}, not a causal language model")
    # transformers makes up an empty tokenizer when the files are missing.
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    if not is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SetupError(f"model {name!r} has no tokenizer.json: save its tokenizer beside it")
    text_config = config.get_text_config()
    return ModelInfo(
        name=name,
        source=source,
        revision=revision,
        fingerprint=digest if packed else _fingerprint(name, source, revision, folder),
        family=config.model_type,
        quantized=any(getattr(config, k, None) for k in ("quantization", "quantization_config")),
        vocab_size=text_config.vocab_size,
        layers=getattr(text_config, "num_hidden_layers", 0),
        width=getattr(text_config, "hidden_size", 0),
        max_model_len=_context(text_config, max_model_len),
        end_token_ids=_end_tokens(folder, text_config, tokenizer),
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        trust_remote_code=trusted,
        remote_model=remote_model,
        multimodal=multimodal,
        experts=experts_of(config),
        vision=multimodal and vision.takes_images(config.model_type, folder),
        gguf=packed,
    )


def _metadata_folder(name: str, source: str, revision: str | None, with_code: bool) -> Path:
    if Path(source).is_dir():
        if revision:
            raise SetupError(f"revision is for hub models, and {name!r} is a folder")
        return Path(source)
    if Path(source).is_absolute():
        raise SetupError(f"model {name!r} was not found: there is no folder {source}")
    disable_progress_bars()
    try:
        return hub_files.metadata_folder(source, revision, with_code)
    except Exception as error:
        raise SetupError(
            hub_files.refusal(name, error)
            or f"model {name!r} was not found: it is not a folder, and the hub gave: "
            + _first_line(error)
        ) from error


def _fingerprint(name: str, source: str, revision: str | None, folder: Path) -> str:
    """The same wherever the files lie, and across hub commits that leave them alone."""

    def digest(file: str) -> str:
        if revision is None or (folder / file).exists():
            return _sha256(folder / file)
        return hub_files.etag(source, revision, file)  # the head node need not hold the weights

    # Stored versions record this. For them, a whole set of shards comes before a single file.
    choices = [[WEIGHTS_FILE]]
    if (folder / INDEX_FILE).exists():
        try:
            choices.insert(0, shards(folder / INDEX_FILE))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SetupError(f"{folder / INDEX_FILE} is not an index of shards") from None
    problems = []
    for files in choices:
        digests = []
        try:
            for file in files:
                digests.append(digest(file))
            return hashlib.sha256(" ".join(digests).encode()).hexdigest()
        except FileNotFoundError:
            problems.append(f"has no {file}; pickled weights are never loaded")
        except OfflineModeIsEnabled:
            problems.append(f"has no {file} in the cache, and HF_HUB_OFFLINE is set")
        except GatedRepoError as error:
            raise SetupError(hub_files.refusal(name, error)) from error
    raise SetupError(f"model {name!r} {problems[0]}")


def _sha256(path: Path) -> str:
    blob = path.resolve(strict=True)
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a file by its ETag
    with blob.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _context(config: Any, wanted: int | None) -> int:
    most: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if most and rope.get("rope_type") == "yarn":  # its config may keep the unscaled length
        scaled = rope.get("original_max_position_embeddings", most) * (rope.get("factor") or 1)
        most = max(most, int(scaled))
    if wanted and most and wanted > most:
        raise SetupError(f"max_model_len is {wanted}, but the model's context is {most} tokens")
    if length := wanted or most:
        return length
    raise SetupError("the model's config gives no context length: set max_model_len")


def _end_tokens(folder: Path, config: Any, tokenizer: Any) -> frozenset[int]:
    if (folder / "generation_config.json").exists():
        config = GenerationConfig.from_pretrained(folder)
    ids = getattr(config, "eos_token_id", None)
    ids = [*(ids if isinstance(ids, list) else [ids]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
