"""Opens a checkpoint as one of mlx-lm's text models, whichever class saved it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_model

from deployments.backends.mlx.config import translate
from deployments.backends.mlx.private_api import model_classes
from weights.names import is_in_tower, text_name

Tensors = dict[str, mx.array]

_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.((?:gate|up|down)_proj\.\w+)")
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")


def open_model(folder: Path, whole: Any) -> Any:
    """`whole` is transformers' config. No tensor is read until it is evaluated.

    It raises `ValueError` if the model lacks a tensor of the checkpoint, or the other way round.
    """
    config = translate(whole)
    model_class, args_class = _classes(config["model_type"], whole.model_type)

    def sanitize(model: Any, stored: Tensors) -> Tensors:
        tensors = _transposed_experts(_text_tensors(stored, config["tie_word_embeddings"]))
        stacks = any(path.endswith(".switch_mlp") for path, _ in model.named_modules())
        own = getattr(model_class, "sanitize", lambda model, tensors: tensors)
        cleaned: Tensors = own(model, dict(tensors))
        if stacks and any(map(_FUSED_EXPERTS.fullmatch, cleaned)):
            cleaned = own(model, _separate_experts(tensors))
        return _stacked_experts(cleaned) if stacks else cleaned

    text_class = type(model_class.__name__, (model_class,), {"sanitize": sanitize})
    model, _ = load_model(
        folder,
        lazy=True,
        model_config=config,
        get_model_classes=lambda config: (text_class, args_class),
    )
    return model.get("language_model", model)


def _classes(text_type: str, whole_type: str) -> tuple[Any, Any]:
    for model_type in (text_type, text_type.removesuffix("_text"), whole_type):
        if classes := model_classes(model_type):
            return classes
    raise ValueError("mlx-lm has no such model")


def _text_tensors(stored: Tensors, tied: bool) -> Tensors:
    tensors = {text_name(name): tensor for name, tensor in stored.items() if not is_in_tower(name)}
    if not tied:
        return tensors
    head, embedding = tensors.get("lm_head.weight"), tensors.get("model.embed_tokens.weight")
    # transformers would untie the two, and use both.
    if head is not None and embedding is not None and not mx.array_equal(head, embedding):
        raise ValueError("lm_head.weight differs from the embedding that its config ties it to")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("lm_head.")}


def _transposed_experts(tensors: Tensors) -> Tensors:
    """mlx-lm knows only quantized experts of gpt-oss. Plain ones are [experts, in, out]."""
    for name in list(tensors):
        if ".experts." in name and f"{name}_bias" in tensors:
            tensors[f"{name}.weight"] = mx.contiguous(tensors.pop(name).swapaxes(1, 2))
    return tensors


def _separate_experts(tensors: Tensors) -> Tensors:
    """transformers fuses the experts in memory, even where mlx-lm expects them to be apart."""
    for name in list(tensors):
        if match := _FUSED_EXPERTS.fullmatch(name):
            block, fused = match.groups()
            parts = fused.split("_")
            for number, expert in enumerate(tensors.pop(name)):
                for part, matrix in zip(parts, mx.split(expert, len(parts)), strict=True):
                    tensors[f"{block}.{number}.{part}_proj.weight"] = matrix
    return tensors


def _stacked_experts(tensors: Tensors) -> Tensors:
    """transformers saves each expert apart, even where mlx-lm expects a checkpoint to fuse them."""
    experts: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for name in list(tensors):
        if match := _ONE_EXPERT.fullmatch(name):
            block, number, tensor = match.groups()
            experts[f"{block}.switch_mlp.{tensor}"][int(number)] = tensors.pop(name)
    for name, by_number in experts.items():
        tensors[name] = mx.stack([by_number[number] for number in sorted(by_number)])
    return tensors
