"""A stock transformers model with our adapters. `batched.py` and `general.py` run steps on it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from ctypes import CDLL
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deployments.backends.base import NO_ENCODER, EngineSpec, Task
from deployments.backends.pytorch import Options
from deployments.backends.pytorch.adapters import Adapters
from deployments.backends.pytorch.device import pick_device, pick_dtype
from deployments.backends.pytorch.experts import Experts
from deployments.backends.pytorch.images import Images
from deployments.backends.pytorch.linear import Projection
from deployments.backends.pytorch.loading import Loader
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.sharing import SharedParameters
from deployments.backends.pytorch.step import Queries, Step
from deployments.backends.pytorch.transfers import Arrays


class Model(ABC):
    """Owns the weights, the adapters, and the memory of what has been computed."""

    slot_bytes: int  # what the cache keeps of one token
    state_bytes = 0  # what recurrent layers keep of one sequence, if the model has any
    shares_prefixes: bool  # whether sequences can have computed tokens in common
    kernels: CDLL | None = None  # ours for the CPU, if it uses them

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        self.device = pick_device(options.device, spec.gpus)
        self.dtype = pick_dtype(spec.dtype, self.device)
        self.adapters = Adapters(self.device, self.dtype)
        self.experts = Experts(self.adapters.runs, spec.model.layers)
        self.images: Images | None = None
        self.shared: SharedParameters | None = None
        self._info = spec.model
        self._options = options
        self._shares = bool(spec.sharing)
        self._loader = Loader(spec.model, options.quantization, self.device, self.dtype)
        self._projections: list[Projection] = []

    def load(self, folder: Path | None) -> None:
        if self.shared:
            self.shared.overwrite(self._loader.read(folder).state_dict())
            return
        self._model = model = self._loader.read(folder)
        self._projections = self._prepare(model)
        self.adapters.attach(model, self._projections, self.experts.attach(model))
        if self._shares:
            self.shared = SharedParameters(model, self._projections)
            return
        for tensor in model.parameters():  # let go of the mapped checkpoint, which may change
            tensor.data = tensor.data.clone() if tensor.is_cpu else tensor.data

    def overwrite(self, folder: Path | None) -> bool:
        """Copy other weights over the loaded ones. False if the model must be loaded anew."""
        if self._model is None or self.shared:
            return False
        if (state := self._loader.mapped(folder, self.experts.exist)) is None:
            return False
        for name, tensor in self._model.state_dict().items():
            tensor.copy_(state[name])
        for projection in self._projections:
            projection.overwrite(state, self.dtype)
        return True

    def reserve(self, slots: int, states: int) -> None:
        """Make the cache, for this many tokens and this many recurrent states."""
        self.experts.reserve(slots)

    def release(self) -> None:
        """Give up the cache, and the weights unless a trainer shares them."""
        self.experts.reserve(0)
        if not self.shared:
            self._model = None
            for projection in self._projections:
                projection.release()

    def refusal(self, task: Task) -> str | None:
        """Why it cannot run a task, for causes that only the loaded model shows."""
        if task.image_inputs and not self._info.vision:
            return NO_ENCODER
        return self.experts.refusal(task)

    def arrays(self, chunks: list[Chunk]) -> Arrays:
        """What `forward` will need on the device, to be uploaded with the step."""
        return {}

    @abstractmethod
    def forward(self, step: Step) -> tuple[Tensor, Queries | None]:
        """The logits of the step's kept rows."""

    @torch.inference_mode()
    def plain_logprobs(self, token_ids: list[int], start: int) -> list[float]:
        """Of `token_ids[start:]`, as a trainer computes them: in one pass, with no cache."""
        tokens = torch.tensor([token_ids], device=self.device)
        logits = self._model(input_ids=tokens, use_cache=False).logits[0, start - 1 : -1]
        logprobs: Tensor = logits.float().log_softmax(-1).gather(1, tokens[0, start:, None])
        return logprobs[:, 0].tolist()

    @abstractmethod
    def _prepare(self, model: Any) -> list[Projection]:
        """Fit a newly loaded model for steps. Returns what has taken over its linear layers."""

    @contextlib.contextmanager
    def _steered(self, step: Step) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer in step.steering_vectors:
                block = self._blocks()[layer]
                hooks.enter_context(block.register_forward_hook(partial(_steer, step, layer)))
            yield

    def _blocks(self) -> nn.ModuleList:
        """The decoder's layers, which families name in several ways."""
        lists = (m for m in self._model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        return next(blocks for blocks in lists if len(blocks) == self._info.layers)


def _steer(step: Step, layer: int, _block: Any, _inputs: Any, output: Any) -> None:
    step.steer(layer, (output[0] if isinstance(output, tuple) else output)[0])
