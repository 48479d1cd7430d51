"""Makes vLLM on the CPU a fair peer: its stock LoRA is several times slower.

It is passed as `worker_extension_cls`, and replaces a per-token weight gather with one product per
adapter. For benchmarks only: it patches vLLM.
"""

from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def add_lora_linear(self, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, **_):
    x, y = x.view(-1, x.shape[-1]), y.view(-1, y.shape[-1])
    row_slots = self.token_lora_indices
    slots = row_slots.unique().tolist()
    for slot in slots:
        if slot < 0:  # base-model rows
            continue
        rows = None if len(slots) == 1 else (row_slots == slot).nonzero()[:, 0]
        inputs = x if rows is None else x[rows]
        parts = y.split(list(output_slices), 1)
        for a, b, part in zip(lora_a_stacked, lora_b_stacked, parts, strict=True):
            shrunk = inputs @ a[slot, 0].T
            if rows is None:
                part.addmm_(shrunk, b[slot, 0].T, alpha=scale)
            else:
                part.index_add_(0, rows, shrunk @ b[slot, 0].T, alpha=scale)


PunicaWrapperCPU.add_lora_linear = add_lora_linear


class Extension:
    """Importing this module in the worker is all that is needed."""
