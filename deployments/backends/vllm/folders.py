"""Adapters as node-local folders, the only form in which vLLM's public API takes them."""

import json
import shutil
from pathlib import Path

import numpy as np

from rollgraph.protocol.tensors import Array, pack
from weights.adapter import PEFT_PREFIX, Adapter, ExpertsLora, LoraLayer, tensor_names


class AdapterFolders:
    """Owns a folder for each adapter that vLLM may read again."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, number: int, adapter: Adapter) -> str:
        """With a scale of 1, so that nothing rests on how vLLM reads a config."""
        tensors: dict[str, Array] = {}
        rank = 1
        for module, layer in adapter.items():
            if isinstance(layer, LoraLayer):
                a, b = names_in_file(module, layer)
                tensors |= {a: layer.a, b: layer.b * np.float32(layer.scale)}
                rank = max(rank, len(layer.a))
            elif isinstance(layer, ExpertsLora):
                tensors |= _experts(module, layer)
                tensors = _blank_partner(module, layer) | tensors
        targets = sorted({module.rpartition(".")[2] for module in adapter})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        folder = self._root / str(number)
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        pack(tensors).tofile(folder / "adapter_model.safetensors")
        return str(folder)

    def remove(self, number: int) -> None:
        shutil.rmtree(self._root / str(number), ignore_errors=True)


def names_in_file(module: str, layer: LoraLayer | ExpertsLora) -> tuple[str, str]:
    """Those of A and B, as peft would save them."""
    if isinstance(layer, ExpertsLora):
        experts, _, matrix = module.rpartition(".")
        return tensor_names(experts if matrix == "down_proj" else f"{experts}.base_layer")
    if layer.place == "embedding":
        return f"{PEFT_PREFIX}{module}.lora_embedding_A", f"{PEFT_PREFIX}{module}.lora_embedding_B"
    return tensor_names(module)


def _experts(module: str, layer: ExpertsLora) -> dict[str, Array]:
    """A is stacked expert by expert, and B rank by rank."""
    a, b = names_in_file(module, layer)
    scaled = layer.b.transpose(1, 2, 0) * np.float32(layer.scale)
    return {a: layer.a.reshape(-1, layer.a.shape[2]), b: scaled.reshape(len(scaled), -1)}


def _blank_partner(module: str, layer: ExpertsLora) -> dict[str, Array]:
    """vLLM adapts both matrices of the experts or neither, so zeros stand in for a missing one."""
    experts, _, matrix = module.rpartition(".")
    count, _, inputs = layer.a.shape
    outputs = layer.b.shape[1]
    if matrix == "down_proj":
        partner, inputs, outputs = "gate_up_proj", outputs, 2 * inputs
    else:
        partner, inputs, outputs = "down_proj", outputs // 2, inputs
    a = np.zeros((count, 1, inputs), np.float32)
    b = np.zeros((count, outputs, 1), np.float32)
    return _experts(f"{experts}.{partner}", ExpertsLora(a, b, 1.0))
