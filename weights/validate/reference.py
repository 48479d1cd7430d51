"""The yardsticks for `verify`, which use no code of any backend."""

from pathlib import Path

from safetensors import safe_open

from rollgraph.protocol.wire import Evidence
from rollgraph.training.judge import EPSILON, judge
from rollgraph.types import Verification
from weights.model.info import ModelInfo, weights_files

SAMPLED_TENSORS, SAMPLED_ROWS = 32, 16


def judge_by_reference(
    info: ModelInfo, adapter: Path | None, evidence: Evidence
) -> list[Verification]:
    """The reference is transformers + peft in float32, on the CPU."""
    import torch
    from peft import PeftModel
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model = info.auto_class().from_pretrained(
        info.source,
        revision=info.revision,
        trust_remote_code=info.trust_remote_code,
        dtype=torch.float32,
        use_safetensors=True,
    )
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    return judge(model, evidence)


def rounds_away(dtype: str | None, original: ModelInfo, trained: Path) -> bool:
    """Whether rounding to `dtype` loses most of what training has changed in the weights."""
    import torch

    if dtype not in EPSILON:
        return False
    after, kind = _files_by_tensor(trained), getattr(torch, dtype)
    before = _files_by_tensor(original.folder())
    names = sorted(after.keys() & before.keys())
    update = lost = 0.0
    for name in names[:: max(1, len(names) // SAMPLED_TENSORS)]:
        rows = []
        for file in (before[name], after[name]):
            with safe_open(file, "pt") as tensors:
                rows.append(tensors.get_slice(name)[:SAMPLED_ROWS].double())
        wanted = rows[1] - rows[0]
        served = rows[1].to(kind).double() - rows[0].to(kind).double()
        update += float(wanted.square().sum())
        lost += float((served - wanted).square().sum())
    return lost > update / 2


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    files = {}
    for name in weights_files(folder):
        with safe_open(folder / name, "pt") as tensors:
            keys = tensors.keys()
            files |= {key: folder / name for key in keys if tensors.get_slice(key).get_shape()}
    return files
