"""A projection whose products, its adapters' too, run on our kernels, with float32 sums."""

import ctypes
from ctypes import CDLL, c_long, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.pytorch.linear import AdapterRuns, Projection, Rows, joined
from rollgraph.protocol.tensors import Array


class Form(IntEnum):
    """As in products.h."""

    FLOATS = 0
    NARROW = 1
    PAIRS = 2


class Matrix(ctypes.Structure):
    """As in products.h. Packing uses one thread, since adapters are packed beside the engine."""

    _fields_ = (
        *((name, c_void_p) for name in ("data", "spans", "bias")),
        *((name, c_long) for name in ("depth", "width", "form")),
    )

    def __init__(
        self,
        kernels: CDLL,
        values: Array,
        bias: Tensor | None = None,
        rounds_inputs: bool = False,
    ) -> None:
        """`values` is [depth, width], with any strides. The width grows to whole panels.

        `rounds_inputs` lets it take its inputs in bfloat16, if its own values are in that type.
        """
        (depth, real), panel = values.shape, kernels.panel_width()
        width = real + -real % panel
        fits = values.flags.forc and kernels.fits_bfloat16(values.ctypes.data, values.size)
        self._data = torch.empty(depth * width, dtype=torch.bfloat16 if fits else torch.float32)
        self._spans = np.empty(2 * width // panel, np.int32)
        self._bias = None if bias is None else np.pad(bias.numpy(), (0, width - real))
        bias_at = None if self._bias is None else self._bias.ctypes.data
        addresses = self._data.data_ptr(), self._spans.ctypes.data, bias_at
        narrow = Form.PAIRS if rounds_inputs and depth % 2 == 0 else Form.NARROW
        super().__init__(*addresses, depth, width, narrow if fits else Form.FLOATS)
        self.address = ctypes.addressof(self)
        strides = (stride // values.itemsize for stride in values.strides)
        kernels.pack(self.address, values.ctypes.data, real, *strides)


class KernelProjection(Projection):
    def __init__(
        self,
        kernels: CDLL,
        layers: dict[str, Any],
        runs: AdapterRuns,
        is_head: bool,
        rounds_inputs: bool = False,
    ) -> None:
        super().__init__(layers, runs, is_head, pack=False)
        self._kernels, self._rounds_inputs = kernels, rounds_inputs
        self._like = self._like.float()
        bias = None if self._bias is None else self._bias.float()
        self._matrix: Matrix | None = self._packed_matrix(self._weight, bias)
        super().release()

    def __call__(self, x: Tensor) -> Tensor:
        """A 16-bit model goes on in its own type, but its logits stay float32."""
        return super().__call__(x).to(torch.float32 if self._is_head else x.dtype)

    @property
    def matrix(self) -> Matrix:
        assert self._matrix is not None
        return self._matrix

    def product(self, rows: Tensor) -> Tensor:
        kernels, matrix, threads = self._kernels, self.matrix, torch.get_num_threads()
        rows = rows.float().contiguous()
        assert rows.shape[1] == matrix.depth
        y = rows.new_empty(rows.shape[0], matrix.width)
        x_at, y_at = rows.data_ptr(), y.data_ptr()
        inputs = rows.bfloat16() if matrix.form == Form.PAIRS else rows
        kernels.project(matrix.address, inputs.data_ptr(), rows.shape[0], y_at, threads)
        for run, change in self._adapted_runs():
            if isinstance(change, Rows):
                change.replace_logits(rows[run], y[run, : self.width])
            else:
                a, b = change
                kernels.adapt(a.address, b.address, x_at, run.start, run.stop, y_at, threads)
        return y if matrix.width == self.width else y[:, : self.width].contiguous()

    def _refill(self, weights: list[Tensor], biases: list[Tensor]) -> None:
        matrix = self._matrix
        assert matrix is not None
        in_bfloat16 = all(weight.dtype == torch.bfloat16 for weight in weights)
        if in_bfloat16 and matrix.form != Form.FLOATS and not biases:
            first, threads = 0, torch.get_num_threads()
            for weight in map(Tensor.contiguous, weights):
                end = first + len(weight)
                self._kernels.refill(matrix.address, weight.data_ptr(), first, end, threads)
                first = end
            return
        self._matrix = matrix = None  # first, so that there are never two
        bias = torch.cat(biases).to(self._like) if biases else None
        self._matrix = self._packed_matrix(joined(weights), bias)

    def _packed_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return Matrix(self._kernels, weight.to(self._like).numpy().T, bias, self._rounds_inputs)

    def release(self) -> None:
        self._matrix = None

    def _prepare(self, values: Array) -> Matrix:
        return Matrix(self._kernels, values)
