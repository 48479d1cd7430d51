"""A batched model whose step takes few operations, whatever its sequences and their lengths."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.pytorch import attention
from deployments.backends.pytorch.batched import BatchedModel
from deployments.backends.pytorch.cuda import kernel, norms
from deployments.backends.pytorch.linear import Projection
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.step import Step
from deployments.backends.pytorch.transfers import Arrays

TILE_ROWS = 64


class PagedModel(BatchedModel):
    def arrays(self, chunks: list[Chunk]) -> Arrays:
        tiles, row, place = [], 0, 0
        for chunk in chunks:
            for position in range(chunk.start, chunk.end, TILE_ROWS):
                count = min(TILE_ROWS, chunk.end - position)
                tiles.append((row, count, position, place))
                row += count
            place += chunk.end
        table = np.concatenate([chunk.sequence.slots for chunk in chunks], dtype=np.int32)
        return super().arrays(chunks) | {"tiles": np.array(tiles, np.int32), "table": table}

    def _prepare(self, model: Any) -> list[Projection]:
        norms.fuse(model)
        return super()._prepare(model)

    def _plan(self, step: Step) -> attention.Plan:
        return _Plan(step, self._layers, self._cache)


class _Plan(attention.Plan):
    def __init__(self, step: Step, layers: list[attention.Layer], caches: list[Tensor]) -> None:
        super().__init__(step, layers, caches)
        self._tiles, self._table = step.uploaded["tiles"], step.uploaded["table"]
        self._most_rows = min(TILE_ROWS, max(chunk.end - chunk.start for chunk in step.chunks))

    def _read(
        self,
        layer: attention.Layer,
        query: Tensor,
        cache: Tensor,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        query = query.to(cache.dtype).contiguous()
        output = torch.empty_like(query)
        lines = self._most_rows * layer.heads // layer.kv_heads
        sizes = kernel.block_sizes(lines, layer.width, cache.itemsize)
        grid = len(self._tiles), layer.kv_heads, -(-lines // sizes["LINES"])
        kernel.attend[grid](
            query,
            cache,
            output,
            self._tiles,
            self._table,
            sinks,
            float(scale),
            HEADS=layer.heads,
            KV_HEADS=layer.kv_heads,
            WIDTH=layer.width,
            WINDOW=layer.window or 0,
            SINKS=layer.sinks,
            num_stages=kernel.STAGES,
            **sizes,
        )
        return output
