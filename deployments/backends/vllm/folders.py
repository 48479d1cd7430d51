"""Adapters as node-local folders, the only form in which vLLM's public API takes them."""

import json
import shutil

import numpy as np

from deployments.backends.scratch import scratch_folder
from rollgraph.protocol.tensors import pack
from weights.adapter import Adapter, tensor_names


class AdapterFolders:
    def __init__(self) -> None:
        self._root = scratch_folder()

    def write(self, number: int, adapter: Adapter) -> str:
        """With one rank and a scale of 1, so that nothing rests on how vLLM reads a config."""
        rank = max(len(layer.a) for layer in adapter.values())
        tensors = {}
        for module, layer in adapter.items():
            (a, b), padding = tensor_names(module), rank - len(layer.a)
            tensors[a] = np.pad(layer.a, ((0, padding), (0, 0))) if padding else layer.a
            scaled = layer.b * np.float32(layer.scale)
            tensors[b] = np.pad(scaled, ((0, 0), (0, padding))) if padding else scaled
        targets = sorted({module.rpartition(".")[2] for module in adapter})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        folder = self._root / str(number)
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        pack(tensors).tofile(folder / "adapter_model.safetensors")
        return str(folder)

    def remove(self, number: int) -> None:
        shutil.rmtree(self._root / str(number), ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
