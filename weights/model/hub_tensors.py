"""Reads parts of a hub model's tensors, so that this node need not hold its weights."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub as hub
import numpy as np
from huggingface_hub.errors import EntryNotFoundError

from rollgraph.protocol import folders
from rollgraph.protocol.folders import INDEX_FILE, WEIGHTS_FILE, StoredTensor
from rollgraph.protocol.tensors import Buffer
from weights import private_api
from weights.model.hub_files import is_there
from weights.model.info import ModelInfo

THREADS = 8
TIMEOUT_S = 30


def configured_tensors(model: ModelInfo) -> dict[str, StoredTensor]:
    """Those of the graph's own checkpoint, wherever it is."""
    if model.revision:
        return HubModel(model.source, model.revision).tensors()
    return folders.in_folder(Path(model.source))


class HubModel:
    """It uses the hub's cache where that has a file. Its errors have no one base class."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def tensors(self) -> dict[str, StoredTensor]:
        with ThreadPoolExecutor(THREADS) as threads:
            files = threads.map(folders.in_file, [partial(self._read, f) for f in self._files()])
            return {name: tensor for file in files for name, tensor in file.items()}

    def _files(self) -> list[str]:
        if not self._cached(WEIGHTS_FILE):
            with contextlib.suppress(EntryNotFoundError):
                shards = folders.shards(self._download(INDEX_FILE))
                revision = self._revision or "main"
                if self._cached(shards[0]) or not is_there(self._name, revision, WEIGHTS_FILE):
                    return shards
        return [WEIGHTS_FILE]

    def _read(self, file: str, start: int, end: int) -> Buffer:
        if path := self._cached(file):
            return folders.read_file(path, start, end)
        url = hub.hf_hub_url(self._name, file, revision=self._revision)
        headers = {"Range": f"bytes={start}-{end - 1}"}
        with private_api.stream_from_hub(url, headers, TIMEOUT_S) as reply:
            hub.hf_raise_for_status(reply)
            if reply.status_code == 206:
                return np.frombuffer(reply.read(), np.uint8)
        # This mirror of the hub sends only whole files.
        return folders.read_file(self._download(file), start, end)

    def _cached(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return Path(path) if isinstance(path, str) else None

    def _download(self, file: str) -> Path:
        return Path(hub.hf_hub_download(self._name, file, revision=self._revision))
