"""The hooks behind `replay_routing`.

Routers differ in how they weigh their experts, but each chooses them with one `topk` over all the
experts. Only the result of that call is replaced, so the family's own formula does the rest.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from rollgraph import private_api
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.experts import Experts

ROUTER_NAMES = ("gate", "router")


class Replay:
    """Owns the hooks on one model. They last until the block has ended and its graphs are freed.

    Gradient checkpointing runs a layer again in the backward pass, which may be after the block.
    """

    def __init__(self, layers: ModuleList, routing: Tensor, experts: Experts) -> None:
        self._layers: list[_Layer] = []
        handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, handles)
        for number, module in enumerate(layers):
            if parts := _router_and_experts(module, number):
                layer = _Layer(number, routing[:, :, number], experts, weakref.ref(self))
                self._layers.append(layer)
                handles += layer.attach(module, *parts)

    def close(self) -> None:
        for layer in self._layers:
            layer.is_open = False

    def check_followed(self) -> None:
        for layer in self._layers:
            if not layer.followed:
                raise layer.refusal("it did not run inside the block, or was compiled before it")


class _Layer:
    """One decoder layer's routing, `[rows, tokens, k]`, and the hooks that apply and check it."""

    def __init__(
        self, number: int, routing: Tensor, experts: Experts, replay: Callable[[], Replay | None]
    ) -> None:
        self.is_open = True
        self.followed = False  # in the layer's latest forward pass
        self._number = number
        self._routing = routing
        self._experts = experts
        self._replay = replay
        self._due_in: int | None = None  # the backward pass that may run this layer again
        self._choice: _ForcedChoice | None = None

    def attach(self, layer: Module, router: Module, experts: Module) -> list[RemovableHandle]:
        return [
            layer.register_forward_pre_hook(self._before_layer),
            router.register_forward_pre_hook(self._before_router),
            # Modes are a stack, so the one that began last must end first.
            router.register_forward_hook(self._after_router, prepend=True, always_call=True),
            experts.register_forward_pre_hook(self._before_experts),
            layer.register_forward_hook(self._after_layer),
        ]

    def refusal(self, why: str) -> InvalidRequest:
        message = f"layer {self._number} cannot follow routed_experts: {why}"
        return InvalidRequest(message, "routed_experts")

    def _before_layer(self, module: Module, args: tuple[Any, ...]) -> None:
        if not self.is_open or private_api.backward_pass() is not None:
            return
        self.followed = False
        if args and args[0].shape[:2] != self._routing.shape[:2]:
            raise self.refusal(
                f"they are for {list(self._routing.shape[:2])} tokens, and the input has "
                f"{list(args[0].shape[:2])}. Slice them as you slice input_ids"
            )

    def _before_router(self, module: Module, args: tuple[Any, ...]) -> None:
        is_due = self._due_in is not None and self._due_in == private_api.backward_pass()
        self._due_in = None
        self._choice = None
        if self.is_open or is_due:
            self._choice = _ForcedChoice(self._routing, self._experts)
            self._choice.begin()

    def _after_router(self, module: Module, args: tuple[Any, ...], output: Any) -> None:
        if self._choice:
            self._choice.end()

    def _before_experts(self, module: Module, args: tuple[Any, ...]) -> None:
        choice, self._choice = self._choice, None
        if choice is None:
            return
        if not choice.is_among(args):
            raise self.refusal("its experts were not given the result of its router's topk")
        self.followed = True

    def _after_layer(self, module: Module, args: tuple[Any, ...], output: Any) -> None:
        if not self.is_open or private_api.backward_pass() is not None:
            return
        if not self.followed:
            raise self.refusal("it did not call its router and its experts, as if they were fused")
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(partial(self._before_backward, self._replay()))

    def _before_backward(self, kept_alive: Replay | None, gradient: Tensor) -> None:
        self._due_in = private_api.backward_pass()


class _ForcedChoice(TorchFunctionMode):
    """While it is active, a `topk` over all the experts gives the recorded ones."""

    def __init__(self, routing: Tensor, experts: Experts) -> None:
        super().__init__()
        self._routing = routing
        self._experts = experts
        self._active = False
        self._chosen: Tensor | None = None
        self._last_mask: tuple[Tensor, Tensor] | None = None  # what came out, and what went in

    def begin(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        self._active = True

    def end(self) -> None:
        if self._active:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._active = False
        self._last_mask = None

    def is_among(self, args: Sequence[Any]) -> bool:
        chosen = self._chosen
        if chosen is None:
            return False
        integers = (arg for arg in args if isinstance(arg, Tensor) and not arg.is_floating_point())
        return any(arg is chosen or arg.flatten().equal(chosen.flatten()) for arg in integers)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._last_mask = result, args[0]
        elif func in (torch.topk, Tensor.topk) and args and self._is_choice(args[0], result[1]):
            return self._replaced(args[0], result[1])
        return result

    def _is_choice(self, scores: Tensor, own: Tensor) -> bool:
        """A router with groups of experts has other calls of `topk`, over fewer scores."""
        return scores.shape[-1] == self._experts.total and own.numel() == self._routing.numel()

    def _replaced(self, scores: Tensor, own: Tensor) -> Any:
        # Such a router masks the groups that it did not choose, where a recorded expert may be.
        if self._last_mask and self._last_mask[0] is scores:
            scores = self._last_mask[1]
        recorded = self._routing.to(own).reshape(own.shape)
        self._chosen = torch.where(recorded < 0, own, recorded)
        return torch.return_types.topk((scores.gather(-1, self._chosen), self._chosen))


def _router_and_experts(layer: Module, number: int) -> tuple[Module, Module] | None:
    """None for a dense layer."""
    pairs = []
    for block in layer.modules():
        children = dict(block.named_children())
        if "experts" in children:
            routers = [children[name] for name in ROUTER_NAMES if name in children]
            pairs.append((routers, children["experts"]))
    match pairs:
        case []:
            return None
        case [([router], experts)]:
            return router, experts
    raise InvalidRequest(
        f"layer {number} cannot follow routed_experts: it must have one module named `experts`, "
        "with a `gate` or a `router` beside it",
        "model",
    )


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
