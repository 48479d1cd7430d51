"""Routed experts: an adapter for each run of rows, and a record of where each token went."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.backends.base import Generation, Task
from deployments.backends.pytorch import device, private_api
from deployments.backends.pytorch.cache import Slots
from deployments.backends.pytorch.linear import AdapterRuns
from deployments.backends.pytorch.step import Step
from deployments.backends.pytorch.transfers import upload_one
from weights.names import is_in_tower, text_name


class Experts:
    """Owns the routing of every slot. It is always kept, since any prefix may be reused."""

    def __init__(self, runs: AdapterRuns, layers: int) -> None:
        self._runs = runs
        self._layers = layers
        self._count = 0  # of the experts in a layer
        self._slots = 0
        self._chosen: dict[int, Tensor] = {}  # in the current step, by layer
        self._table: Tensor | None = None

    def attach(self, model: Any) -> dict[str, tuple[int, int, int]]:
        """Returns the weights that take an adapter, each with its experts, outputs and inputs."""
        shapes = {}
        for name, module in model.named_modules():
            layer = re.search(r"\.(\d+)\.", name)
            if layer and private_api.is_experts(module) and not is_in_tower(name):
                name = text_name(name)
                module.forward = partial(self._call, int(layer[1]), name, module, module.forward)
                self._count = module.num_experts
                for part in _parts(module):
                    count, *sides = getattr(module, part).shape
                    outputs, inputs = reversed(sides) if module.is_transposed else sides
                    shapes[f"{name}.{part}"] = count, outputs, inputs
        return shapes

    @property
    def exist(self) -> bool:
        return bool(self._count)

    def reserve(self, slots: int) -> None:
        self._slots, self._table = slots, None

    def refusal(self, task: Task) -> str | None:
        if isinstance(task, Generation) and task.sampling.routed_experts and not self._count:
            return "routed_experts: the model has no experts whose routing this backend can read"
        return None

    def record(self, step: Step) -> None:
        """Keep the routing of the forward pass that has just run."""
        if not self._chosen:
            return
        nothing = torch.zeros_like(next(iter(self._chosen.values())))
        chosen = torch.stack([self._chosen.get(layer, nothing) for layer in range(self._layers)], 1)
        if self._table is None:
            kind = torch.uint8 if self._count <= 256 else torch.int16
            self._table = device.reserve((self._slots, *chosen.shape[1:]), kind, chosen.device)
        self._table[step.new_slots] = chosen.to(self._table.dtype)

    def routing(self, runs: list[Slots]) -> list[NDArray[np.unsignedinteger]]:
        """[slots, layers, k] for each run of slots."""
        assert self._table is not None
        slots = upload_one(np.concatenate(runs), np.int64, self._table.device)
        joined = self._table[slots].cpu().numpy().view(f"u{self._table.itemsize}")
        return np.split(joined, np.cumsum([len(run) for run in runs])[:-1])

    def _call(self, layer: int, name: str, module: Any, stock: Any, *args: Any, **more: Any) -> Any:
        hidden, chosen, shares = *args, *more.values()
        self._chosen[layer] = chosen
        names = [f"{name}.{part}" for part in _parts(module)]
        if not any(name in lora for _, lora in self._runs.body for name in names):
            return stock(hidden, chosen, shares)
        experts, order = chosen.flatten().sort()
        rows = order // chosen.shape[1]
        numbers = torch.arange(module.num_experts, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

        def product(x: Tensor, part: str) -> Tensor:
            weight = getattr(module, part)
            y = private_api.grouped_product(x, weight if module.is_transposed else weight.mT, ends)
            if module.has_bias:
                y += getattr(module, f"{part}_bias")[experts]
            for run, lora in self._runs.body:
                if matrices := lora.get(f"{name}.{part}"):
                    change = x
                    for matrix in matrices:
                        change = private_api.grouped_product(change, matrix, ends)
                    start, stop, _ = run.indices(len(hidden))
                    y += change.where(((start <= rows) & (rows < stop))[:, None], 0)
            return y

        up, down = _parts(module)
        inner = private_api.activate_experts(module, product(hidden[rows], up))
        outputs = product(inner, down)[order.argsort()].view(*chosen.shape, -1)
        return (outputs * shares[..., None]).sum(1).to(hidden.dtype)


def _parts(module: Any) -> tuple[str, ...]:
    """The weights that we can adapt, in the order of their use."""
    if module.has_post_expert_norm:
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
