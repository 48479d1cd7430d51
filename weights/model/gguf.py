"""Finds a GGUF file, and unpacks its config and its tokenizer for transformers."""

import contextlib
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from weights import private_api
from weights.model import hub_files
from weights.model.info import SetupError, cache_folder

# Each is tested against transformers.
FAMILIES = ("llama", "qwen2", "qwen3")


def is_named(model: str) -> bool:
    """A path or `owner/repo/file` that ends in .gguf, or a name in tinygrad's catalog."""
    return model.endswith(".gguf") or bool(re.fullmatch(r"[\w.-]+:[\w.-]+", model))


def find(source: str, revision: str | None) -> Path:
    if not find_spec("tinygrad"):
        raise SetupError("a GGUF file needs tinygrad on this node: pip install '.[tinygrad]'")
    if Path(source).is_absolute():
        if not Path(source).is_file():
            raise SetupError(f"model {source!r} was not found: there is no such file")
        if revision:
            raise SetupError(f"revision is for hub models, and {source!r} is a file")
        return Path(source)
    from huggingface_hub import hf_hub_download

    if not source.endswith(".gguf"):
        if source not in (known := catalog()):
            raise SetupError(f"model {source!r} is not in tinygrad's catalog: {', '.join(known)}")
        source = known[source]
    try:
        owner, repo, file = source.split("/", 2)
        return Path(hf_hub_download(f"{owner}/{repo}", file, revision=revision))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] if source.count("/") > 1 else "no such name"
        raise SetupError(
            hub_files.refusal(source, error)
            or f"model {source!r} is neither a file nor owner/repo/file on the hub: {cause}"
        ) from error


def catalog() -> dict[str, str]:
    """Those of tinygrad's models that are of our families, as `owner/repo/file`."""
    from tinygrad.llm.cli import models

    return {
        name: url.split("/", 3)[3].replace("/resolve/main/", "/")
        for name, url in models.items()
        if re.fullmatch(r"(llama3[.\d]*|qwen3):(?!.*-a\d).+", name)
    }


def unpack_metadata(file: Path, digest: str) -> Path:
    """A folder that transformers reads as it would any model's, but for the weights."""
    cache = cache_folder()
    if not (folder := cache / f"gguf-{digest[:32]}").exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            try:
                _write_metadata(file, draft := Path(scratch) / "model")
            except Exception as error:
                raise SetupError(f"model {str(file)!r} cannot be read: {error!s:.300}") from error
            with contextlib.suppress(OSError):  # another process was quicker
                draft.rename(folder)
    return folder


def _write_metadata(file: Path, folder: Path) -> None:
    from tokenizers import pre_tokenizers, processors
    from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

    reader = private_api.gguf_reader()
    facts, _ = reader.read_gguf_metadata(str(file))
    if (family := facts["general.architecture"]) not in FAMILIES:
        raise ValueError(f"it is a {family}, and the families served are {', '.join(FAMILIES)}")
    # tinygrad would pass over these, and give wrong logprobs.
    for key in ("rope.scaling.type", "attention.sliding_window", "expert_count"):
        if facts.get(f"{family}.{key}") not in (None, 0, "none"):
            raise ValueError(f"{family}.{key} is not supported")
    config = AutoConfig.for_model(
        family,
        vocab_size=facts["tokenizer.ggml.tokens"],
        hidden_size=facts[f"{family}.embedding_length"],
        num_hidden_layers=facts[f"{family}.block_count"],
        num_attention_heads=facts[f"{family}.attention.head_count"],
        num_key_value_heads=facts[f"{family}.attention.head_count_kv"],
        max_position_embeddings=facts[f"{family}.context_length"],
    )
    if facts.get("general.file_type", 0) not in (0, 1, 32):  # float32, float16 and bfloat16
        config.quantization = "gguf"
    config.save_pretrained(folder)
    ends = [facts.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    GenerationConfig(eos_token_id=[end for end in ends if end is not None]).save_pretrained(folder)

    _, vocabulary, settings = reader.get_gguf_tokenizer(str(file))
    tokenizer: Any = reader.convert_gguf_tokenizer(family, vocabulary)[0]
    kind = facts.get("tokenizer.ggml.pre")
    if kind == "smollm":  # transformers does not know that it splits numbers into digits
        steps = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    if llama3 := kind == "llama-bpe":
        tokenizer.model.ignore_merges = True
    usual = llama3 or facts["tokenizer.ggml.model"] == "llama"
    if facts.get("tokenizer.ggml.add_bos_token", usual):
        first = settings["bos_token"], facts["tokenizer.ggml.bos_token_id"]
        tokenizer.post_processor = processors.TemplateProcessing(
            [first[0], "$A"], special_tokens=[first]
        )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(folder)
