"""Finds out, by running a model on a few tokens, whether and how it can be batched.

Steps pack many sequences into one row. That is right only if tokens meet nowhere but in attention
and in the recurrent layers, both of which we replace, and if that attention is one that we have.
A probe of logprobs cannot show all of this: it is short, and 16 bits hide small errors.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from deployments.backends.pytorch import attention
from deployments.backends.pytorch.linear import text_linears
from deployments.backends.pytorch.recurrent import RecurrentLayers

NAME = "rollgraph_survey"  # as `attention.NAME`, but the model makes masks for it
TOKENS = [5, 6, 7, 8, 9]
ORDER = [3, 0, 4, 2, 1]
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
# Arguments of transformers' attention functions that we follow, or that change no result.
FOLLOWED = {"scaling", "s_aux", "sliding_window", "is_causal"}
INERT = {"dropout", "position_ids", "use_cache", "return_dict", "logits_to_keep"}


class Unbatchable(Exception):
    """The model must run on the general path."""


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask. A model that computes with its masks fails on it, as it should."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@torch.inference_mode()
def survey(model: Any, recurrent: RecurrentLayers, context: int) -> list[attention.Layer]:
    """The model's calls of attention, in their order."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        raise Unbatchable(f"it has layers of the type {min(others)}")
    tokens = torch.tensor([TOKENS], device=model.device)
    keep = torch.arange(len(TOKENS), device=model.device)  # a tensor, as in a step
    forward = partial(model, logits_to_keep=keep, use_cache=False)
    calls = _Calls(context)
    with recurrent.bypassed():
        with attention.switched(model, NAME), attention.through(calls.note), _all_rows_only(model):
            forward(input_ids=tokens)
        if not calls.layers:
            raise Unbatchable("it does not use transformers' attention functions")
        with attention.switched(model, attention.NAME), attention.through(_own_token_only):
            _check_tokens_are_apart(forward, tokens, context)
    return calls.layers


class _Calls:
    def __init__(self, context: int) -> None:
        self.layers: list[attention.Layer] = []
        self._context = context
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def note(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> Tensor:
        given = {name for name, it in more.items() if it is not None and it is not False}
        if others := given - FOLLOWED - INERT:
            raise Unbatchable(f"its attention takes {min(others)}")
        if not isinstance(mask, _Mask) or not query.shape[2] == key.shape[2] == len(TOKENS):
            raise Unbatchable("its attention has a mask or keys of its own making")
        same = (index for index, (k, v) in enumerate(self._inputs) if k is key and v is value)
        layer = attention.Layer(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            width=max(key.shape[3], value.shape[3]),
            window=_window(mask, self._context),
            sinks=more.get("s_aux") is not None,
            borrows=next(same, None),
        )
        self.layers.append(layer)
        self._inputs.append((key, value))
        return _own_token_only(query, key, value, mask)


def _window(mask: _Mask, context: int) -> int | None:
    """How many of the last keys a query sees, if not all."""
    zero, keys = torch.tensor(0), torch.arange(context)
    queries = torch.tensor([0, context // 3, context // 2, context - 2, context - 1])[:, None]
    allowed = mask.allows(zero, zero, queries, keys)
    window = int(allowed[-1].sum())
    if not torch.equal(allowed, (keys <= queries) & (keys > queries - window)):
        raise Unbatchable("its mask is neither causal nor a sliding window")
    return window if window < context else None


def _own_token_only(query: Tensor, key: Tensor, value: Tensor, mask: Any, **_: Any) -> Tensor:
    """In place of attention: for each token, something that depends on all three of its inputs."""
    repeats = query.shape[1] // key.shape[1]
    own = query.mean(-1, keepdim=True) + key.mean(-1, keepdim=True).repeat_interleave(repeats, 1)
    return (value.repeat_interleave(repeats, 1) * own.cos()).transpose(1, 2).contiguous()


def _check_tokens_are_apart(forward: Callable[..., Any], tokens: Tensor, context: int) -> None:
    """With attention out of the way, the order of the rows must not matter."""
    positions = torch.linspace(0, context - 1, len(TOKENS)).long()[None].to(tokens.device)
    first, second = (
        forward(input_ids=tokens[:, at], position_ids=positions[:, at]).logits.float()
        for at in (slice(None), ORDER)
    )
    if not (first[:, ORDER] - second).abs().mean() <= first.std() * 0.01:
        raise Unbatchable("its tokens meet outside its attention, or it ignores position_ids")


def _all_rows_only(model: Any) -> contextlib.ExitStack:
    """An adapter is applied to a run of rows, so every linear layer must get all of them."""

    def check(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].shape[:-1].numel() != len(TOKENS):
            raise Unbatchable("one of its linear layers does not take a row for each token")

    hooks = contextlib.ExitStack()
    for layer in text_linears(model).values():
        hooks.enter_context(layer.register_forward_pre_hook(check))
    return hooks


attention.register(NAME)
AttentionMaskInterface.register(NAME, lambda mask_function, **_: _Mask(mask_function))
