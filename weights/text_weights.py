"""Earlier releases stored the full weights of some multimodal models as those of the text model."""

import shutil
from pathlib import Path

from rollgraph.export import checkpoints
from weights.checkpoint.manifest import Manifest
from weights.checkpoint.stored import PATCHED_FILE, unpack
from weights.checkpoint.writer import CheckpointWriter
from weights.model.info import ModelInfo
from weights.names import is_in_tower


def loadable(model: ModelInfo, folder: Path, spare: Path) -> Path:
    """`folder`, or a copy at `spare`: unpatched, with the checkpoint's own names and towers."""
    if (folder / PATCHED_FILE).exists():
        unpack(folder, spare)
        return spare
    if not model.multimodal or any(map(is_in_tower, Manifest.read(folder).by_name)):
        return folder
    from weights.validate.layout import Layout  # It loads torch.

    layout = Layout(model)
    stored = checkpoints.from_folder(folder)
    weights = stored.remade(layout.recipes(stored.manifest, None))
    shutil.rmtree(spare, ignore_errors=True)
    writer = CheckpointWriter(spare, layout.complete(weights.manifest), [folder])
    layout.fill(writer)
    for pieces in checkpoints.chunks({one.name: one.size for one in writer.missing}):
        writer.write(pieces, weights.gather(pieces))
    writer.finish()
    return spare
