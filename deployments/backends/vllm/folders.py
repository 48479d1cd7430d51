"""Adapters as node-local folders, the only form in which vLLM's public API takes them."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil

from rollgraph._tensors import pack
from weights.adapter import Adapter, tensor_names

PREFIX = "rollgraph-vllm-"


class AdapterFolders:
    def __init__(self) -> None:
        for stale in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):  # of replicas that were killed
            owner = stale.name.removeprefix(PREFIX).partition("-")[0]
            if owner.isdigit() and not psutil.pid_exists(int(owner)):
                shutil.rmtree(stale, ignore_errors=True)
        self._root = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-"))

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
