"""A projection whose products, its adapters' too, run on our kernels, in float32."""

import ctypes
from ctypes import CDLL, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.pytorch.linear import AdapterRuns, Projection, Rows, joined
from rollgraph.protocol.tensors import Array


class Matrix(ctypes.Structure):
    """As in products.h. Packing uses one thread, since adapters are packed beside the engine."""

    _fields_ = (
        *((name, c_void_p) for name in ("data", "spans", "bias")),
        *((name, c_long) for name in ("depth", "width", "narrow")),
    )

    def __init__(self, kernels: CDLL, values: Array, bias: Tensor | None = None) -> None:
        """`values` is [depth, width], with any strides. The width grows to whole panels."""
        (depth, real), panel = values.shape, kernels.panel_width()
        width = real + -real % panel
        whole = values.flags.forc and kernels.fits_bfloat16(values.ctypes.data, values.size)
        self._data = torch.empty(depth * width, dtype=torch.bfloat16 if whole else torch.float32)
        self._spans = np.empty(2 * width // panel, np.int32)
        self._bias = None if bias is None else np.pad(bias.numpy(), (0, width - real))
        bias_at = None if self._bias is None else self._bias.ctypes.data
        super().__init__(
            self._data.data_ptr(), self._spans.ctypes.data, bias_at, depth, width, whole
        )
        self.address = ctypes.addressof(self)
        strides = (stride // values.itemsize for stride in values.strides)
        kernels.pack(self.address, values.ctypes.data, real, *strides)


class KernelProjection(Projection):
    def __init__(
        self, kernels: CDLL, layers: dict[str, Any], runs: AdapterRuns, is_head: bool
    ) -> None:
        super().__init__(layers, runs, is_head, pack=False)
        self._kernels = kernels
        self._like = self._like.float()
        bias = None if self._bias is None else self._bias.float()
        self._matrix: Matrix | None = Matrix(kernels, self._weight.float().numpy().T, bias)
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
        kernels.project(matrix.address, x_at, rows.shape[0], y_at, threads)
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
        if matrix.narrow and not biases and all(w.dtype == torch.bfloat16 for w in weights):
            first, threads = 0, torch.get_num_threads()
            for weight in map(Tensor.contiguous, weights):
                end = first + len(weight)
                self._kernels.refill(matrix.address, weight.data_ptr(), first, end, threads)
                first = end
            return
        self._matrix = matrix = None  # first, so that there are never two
        bias = torch.cat(biases).to(self._like) if biases else None
        self._matrix = Matrix(self._kernels, joined(weights).to(self._like).numpy().T, bias)

    def release(self) -> None:
        self._matrix = None

    def _prepare(self, values: Array) -> Matrix:
        return Matrix(self._kernels, values)
