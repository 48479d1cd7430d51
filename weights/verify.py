"""The weights actor's part of `verify`. Its yardsticks use no code of any backend."""

import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.folders import in_file, in_folder, read_file
from rollgraph.protocol.tensors import unpack
from rollgraph.protocol.wire import Evidence
from rollgraph.training.judge import EPSILON, judge, sketches
from rollgraph.transport.runtime import Runtime
from rollgraph.types import Verification
from weights.adapter import PEFT_PREFIX, VersionKey
from weights.api import StoredFacts
from weights.checkpoint.stored import Stored
from weights.disk import as_unavailable
from weights.model.info import ModelInfo
from weights.names import has_text_names
from weights.store.folder import WEIGHTS_FILE
from weights.store.versions import VersionStore
from weights.text_weights import loadable

SAMPLED_TENSORS = 32
SAMPLED_ROWS = 16
PARAMETERS_PER_THREAD = 50e6
MOST_THREADS = 16  # More would only wait for memory, and take the replicas' cores.


def stored_facts(
    store: VersionStore, model: ModelInfo, key: VersionKey, dtypes: set[str | None]
) -> StoredFacts:
    """It reads the disk. `dtypes` are the types that the replicas run in."""
    base = store.base_of(key).key
    with as_unavailable(f"the weights of {key} cannot be read"):
        lossy = {d for d in dtypes if base.number and _rounds_away(d, model, store.path(base))}
    digest = store.record(key).digest if key.number else None
    if not key.number or key == base:
        return StoredFacts(digest, [], lossy)
    matrices, _ = unpack(store.read_adapter(key)[1])
    return StoredFacts(digest, sketches(matrices.values()), lossy)


async def judge_stored(
    runtime: Runtime, store: VersionStore, model: ModelInfo, key: VersionKey, evidence: Evidence
) -> list[Verification]:
    """Judge the replicas' samples by the stored version, in a process of its own."""
    if model.gguf:
        raise InvalidRequest(
            "verify reads no GGUF file: make the original the graph's model, and the GGUF a "
            "pool's; or pass `against`"
        )
    base = store.base_of(key).key
    weights = store.path(base) if base.number else None
    adapter = store.path(key) if key.number and key != base else None
    return await runtime.run_apart(_judge_by_reference, model, weights, adapter, evidence)


def _judge_by_reference(
    info: ModelInfo, weights: Path | None, adapter: Path | None, evidence: Evidence
) -> list[Verification]:
    """The reference is transformers + peft in float32, on the CPU."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    from weights import reference

    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        if weights:
            source = loadable(info, weights, Path(scratch) / "weights")
            info = replace(info, source=str(source), revision=None)
        model = reference.load(info)
        if adapter:
            _put_on(model, adapter, info.multimodal)
        threads = torch.get_num_threads()  # Ray gives a task one.
        useful = math.ceil(model.num_parameters() / PARAMETERS_PER_THREAD)
        torch.set_num_threads(min(useful, psutil.cpu_count(logical=False) or 1, MOST_THREADS))
        try:
            # The reference has the stored adapter itself, so there are no values to compare.
            return judge(model, replace(evidence, sketches=[]))
        finally:
            torch.set_num_threads(threads)


def _put_on(model: Any, adapter: Path, multimodal: bool) -> None:
    """An adapter is stored under the names of the class that it was made on."""
    from peft import PeftModel

    from weights.model.text_model import text_model

    names = in_file(partial(read_file, adapter / WEIGHTS_FILE))
    as_text = multimodal and has_text_names(name.removeprefix(PEFT_PREFIX) for name in names)
    adapted = text_model(model) if as_text else model
    PeftModel.from_pretrained(adapted, adapter, torch_device="cpu")
    model.set_output_embeddings(adapted.get_output_embeddings())


def _rounds_away(dtype: str | None, original: ModelInfo, trained: Path) -> bool:
    """Whether rounding to `dtype` loses most of what training has changed in the weights."""
    import torch

    if dtype not in EPSILON:
        return False
    kind = getattr(torch, dtype)
    before = in_folder(original.folder())
    after = Stored.read(trained).tensors(trained)
    names = sorted(name for name in after.keys() & before.keys() if after[name].shape)
    update = lost = 0.0
    for name in names[:: max(1, len(names) // SAMPLED_TENSORS)]:
        count = SAMPLED_ROWS * math.prod(after[name].shape[1:])
        old = torch.tensor(before[name].values(0, count))
        new = torch.tensor(after[name].values(0, count))
        wanted = new.double() - old.double()
        served = new.to(kind).double() - old.to(kind).double()
        update += float(wanted.square().sum())
        lost += float((served - wanted).square().sum())
    return lost > update / 2
