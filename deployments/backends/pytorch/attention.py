"""Puts our attention into a stock model, for a step whose tokens are packed into one row."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from deployments.backends.pytorch.private_api import attention_name
from deployments.backends.pytorch.step import Queries, Step

NAME = "rollgraph"

Attend = Callable[..., Tensor]
"""Takes a query, a key and a value as [1, heads, tokens, width], and gives tokens before heads."""

_current: ContextVar[Attend] = ContextVar("attend")


@dataclass(frozen=True)
class Layer:
    """One call of attention in a forward pass."""

    heads: int
    kv_heads: int
    width: int  # of keys and of values. Where they differ, the narrower is padded.
    window: int | None
    sinks: bool  # each head has a learned score that takes a share of the attention, for no value
    borrows: int | None  # the earlier layer whose keys and values it reads, if it has none

    @property
    def slot(self) -> tuple[int, int, int]:
        return 2, self.kv_heads, self.width


class Plan(ABC):
    """One step's attention, worked out once for all layers.

    Each layer's cache is [slots, keys or values, heads, width].
    """

    def __init__(self, step: Step, layers: list[Layer], caches: list[Tensor]) -> None:
        self._calls = zip(layers, caches, strict=True)
        self._new = step.new_slots

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: None, **more: Any) -> Tensor:
        layer, cache = next(self._calls)
        scale = more.get("scaling") or query.shape[-1] ** -0.5
        value_width = value.shape[-1]
        query, key, value = (
            _padded(x[0].transpose(0, 1), layer.width) for x in (query, key, value)
        )
        self.last = Queries(query, cache[:, 0], scale, layer.window)
        if layer.borrows is None:
            cache[self._new] = torch.stack((key, value), 1).to(cache.dtype)
        return self._read(layer, query, cache, scale, more.get("s_aux"))[None, ..., :value_width]

    @abstractmethod
    def _read(
        self, layer: Layer, query: Tensor, cache: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """The cache has the step's keys. The query and the result are [tokens, heads, width]."""


def _padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))


@contextlib.contextmanager
def through(attend: Attend) -> Iterator[None]:
    """Have a model that was switched to a registered name call `attend`, in each layer."""
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def switch(model: Any, name: str) -> str:
    """Give the text model another attention function. Returns the name of the one that it had."""
    text = model.config.get_text_config()
    before = attention_name(text)
    model.set_attn_implementation(name if text is model.config else {"text_config": name})
    return before


@contextlib.contextmanager
def switched(model: Any, name: str) -> Iterator[None]:
    before = switch(model, name)
    try:
        yield
    finally:
        switch(model, before)


def register(name: str) -> None:
    def attention(module: Any, *inputs: Any, attention_mask: Any = None, **more: Any) -> Any:
        query, key, value, mask = (*inputs, attention_mask)[:4]
        return _current.get()(query, key, value, mask, **more), None

    AttentionInterface.register(name, attention)


register(NAME)
