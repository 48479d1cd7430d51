"""The stored format. A version's folder appears whole, by one rename, or not at all."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from rollgraph.process.log import get_logger
from rollgraph.protocol.folders import read_file
from rollgraph.protocol.options import DEFAULT_POLICY, invalid
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Piece, TensorInfo
from weights.adapter import VersionKey
from weights.checkpoint.manifest import fault_in
from weights.checkpoint.stored import Stored
from weights.checkpoint.writer import CheckpointWriter
from weights.disk import MISSING, sync, with_retries
from weights.model.info import SetupError
from weights.store.records import Policy, Record
from weights.store.runs import Run

FORMAT = 2  # It only adds to format 1, so the one step from that is the new number.
FORMAT_FILE = "format.json"
RUNS_FILE = "runs.json"
POLICY_FILE = "policy.json"
VERSION_FILE = "version.json"
WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
PIN_FILE = "pinned"
LOCK_WAIT_S = 10.0  # The actor that this one replaces may still be exiting.

logger = get_logger()
JsonFile = TypeVar("JsonFile", bound=BaseModel)


class Damaged(Exception):
    """What is on disk is not what was written."""


class _FormatFile(BaseModel):
    format: int
    model: str = ""


class _RunsFile(BaseModel):
    runs: list[Run]


class _PolicyFile(BaseModel):
    name: str
    deleted_through: int


class _VersionFile(BaseModel):
    policy: str
    number: int
    digest: str
    config_digest: str
    base_fingerprint: str
    base: int
    base_digest: str
    base_policy: str = DEFAULT_POLICY
    request_id: str
    metadata: dict[Any, Any]
    created: float = 0
    run: int = 0


class StateFolder:
    """Owns one base model's folder under `state_dir`, which is locked while it is open."""

    def __init__(self, state_dir: Path, source: str, fingerprint: str) -> None:
        self.root = state_dir / _slug(source)
        self.fingerprint = fingerprint
        self._scratch = self.root / ".scratch"
        with _setting_up():
            self.root.mkdir(parents=True, exist_ok=True)
            self._lock = (self.root / ".lock").open("a")
            self._acquire_lock()
            found = self._check_format()
            shutil.rmtree(self._scratch, ignore_errors=True)  # what a crash left half done
            self._scratch.mkdir()
            if found != FORMAT:
                self._replace(self.root / FORMAT_FILE, _FormatFile(format=FORMAT, model=source))

    def close(self) -> None:
        self._lock.close()

    def path(self, key: VersionKey) -> Path:
        return self.root / _slug(key.policy) / f"v{key.number:06d}"

    def scratch_path(self) -> Path:
        """A new name on the same file system. Whatever has it is erased at the next start."""
        return self._scratch / uuid.uuid4().hex

    def write_adapter(self, record: Record, config: dict[str, Any], buffer: Buffer) -> None:
        """Store an adapter, whose digest the record has. It is durable when this returns."""
        scratch = self.scratch_path()
        config_bytes = _indented(config)
        try:
            scratch.mkdir()
            _write(scratch / WEIGHTS_FILE, buffer.data)
            _write(scratch / CONFIG_FILE, config_bytes)
            self._commit(record, scratch, config_bytes)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def write_full_weights(self, record: Record, writer: CheckpointWriter) -> None:
        """The same, for full weights. It sets the digest, and they are their own base."""
        record.base_policy, record.base = record.key
        record.digest = record.base_digest = writer.manifest.digest
        try:
            writer.finish()
            self._commit(record, writer.folder, writer.manifest.config.encode())
        finally:
            shutil.rmtree(writer.folder, ignore_errors=True)

    def write_policy(self, policy: Policy) -> None:
        folder = self.root / _slug(policy.name)
        folder.mkdir(exist_ok=True)
        sync(self.root)
        content = _PolicyFile(name=policy.name, deleted_through=policy.deleted_through)
        self._replace(folder / POLICY_FILE, content)

    def write_pin(self, key: VersionKey, pinned: bool) -> None:
        if pinned:
            (self.path(key) / PIN_FILE).touch()
        else:
            (self.path(key) / PIN_FILE).unlink(missing_ok=True)
        sync(self.path(key))

    def write_runs(self, runs: list[Run]) -> None:
        with _setting_up():
            self._replace(self.root / RUNS_FILE, _RunsFile(runs=runs))

    def remove(self, key: VersionKey) -> None:
        if self.path(key).exists():
            shutil.rmtree(self.path(key).rename(self.scratch_path()))

    def restore(self) -> dict[str, Policy]:
        """Everything on disk. A damaged version is kept, with its `error` set."""
        policies = [
            self._restore_policy(folder)
            for folder in _listing(self.root)
            if folder.is_dir() and not folder.name.startswith(".") and _listing(folder)
        ]
        return {policy.name: policy for policy in policies}

    def read_runs(self) -> list[Run]:
        """Oldest first. Without them, clients from before a restart are asked to connect again."""
        try:
            return _parse(_RunsFile, self.root / RUNS_FILE).runs
        except (FileNotFoundError, ValueError):
            return []

    def read_adapter(self, record: Record) -> tuple[dict[str, Any], Buffer]:
        with self._reading(record) as folder:
            config = (folder / CONFIG_FILE).read_bytes()
            buffer = np.fromfile(folder / WEIGHTS_FILE, np.uint8)
            self._check_version_file(record, config, CONFIG_FILE)
            if hashlib.sha256(buffer.data).hexdigest() != record.digest:
                raise Damaged(f"{folder / WEIGHTS_FILE} is damaged: its digest has changed")
            return json.loads(config), buffer

    def read_checkpoint(self, record: Record) -> Stored:
        with self._reading(record) as folder:
            stored = Stored.read(folder)
            self._check_version_file(record, stored.manifest.config.encode(), "config.json")
            if stored.manifest.digest != record.digest:
                raise Damaged(f"{folder} is damaged: its list of tensors has changed")
            stored.check_sizes(folder)
            return stored

    def read_tensors(self, record: Record, stored: Stored, pieces: list[Piece]) -> Buffer:
        with self._reading(record) as folder:
            return stored.gather(folder, pieces)

    def read_files(self, record: Record, pieces: list[Piece]) -> Buffer:
        with self._reading(record) as folder:
            parts = [read_file(folder / name, start, end) for name, start, end in pieces]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def check_tensors(self, record: Record, stored: Stored, tensors: list[TensorInfo]) -> None:
        with self._reading(record) as folder:
            for name in (tensor.name for tensor in tensors):
                if fault := fault_in(folder / stored.file(name), stored.source(name)):
                    raise Damaged(f"{folder} is damaged: {name} {fault}")

    def _commit(self, record: Record, scratch: Path, config: bytes) -> None:
        content = _VersionFile(
            **record.key._asdict(),
            **vars(record),
            config_digest=hashlib.sha256(config).hexdigest(),
            base_fingerprint=self.fingerprint,
        )
        final = self.path(record.key)
        if not (final.parent / POLICY_FILE).exists():
            self.write_policy(Policy(record.key.policy))
        # It is not indented: deeply nested metadata would take many times its size.
        _write(scratch / VERSION_FILE, json.dumps(dict(content)).encode())
        record.files = _files(scratch)
        sync(scratch)
        scratch.rename(final)
        try:
            sync(final.parent)
        except OSError:  # The caller is told that it failed, so it must not come back.
            final.rename(scratch)
            raise

    @contextlib.contextmanager
    def _reading(self, record: Record) -> Iterator[Path]:
        """Any other `OSError` is raised as it is: it says nothing about what is on disk."""
        try:
            yield self.path(record.key)
        except (*MISSING, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self.path(record.key)} is damaged: {error!r}") from error

    def _check_version_file(self, record: Record, config: bytes, config_file: str) -> None:
        folder = self.path(record.key)
        stored = _parse(_VersionFile, folder / VERSION_FILE)
        if stored.base_fingerprint != self.fingerprint:
            raise Damaged(f"{folder} was made for other base model weights")
        if (key := VersionKey(stored.policy, stored.number)) != record.key:
            raise Damaged(f"{folder} holds {key}")
        if hashlib.sha256(config).hexdigest() != stored.config_digest:
            raise Damaged(f"{folder / config_file} is damaged: its digest has changed")

    def _restore_policy(self, folder: Path) -> Policy:
        try:
            stored = with_retries(_parse, _PolicyFile, folder / POLICY_FILE)
            if _slug(stored.name) != folder.name:
                raise ValueError(f"it names the policy {stored.name!r}")
        except (OSError, ValueError) as error:
            # Guessing could reuse a number, or bring a deleted version back.
            raise SetupError(
                f"{folder / POLICY_FILE} is damaged ({error!r}): restore it, or move {folder} away"
            ) from error
        names = [path.name for path in _listing(folder)]
        numbers = sorted(int(name[1:]) for name in names if re.fullmatch(r"v\d{6,}", name))
        records = {n: self._restore_record(VersionKey(stored.name, n)) for n in numbers}
        last_number = max([stored.deleted_through, *numbers])
        return Policy(stored.name, last_number, stored.deleted_through, records)

    def _restore_record(self, key: VersionKey) -> Record:
        file = self.path(key) / VERSION_FILE
        pinned = (self.path(key) / PIN_FILE).exists()
        try:
            stored = with_retries(_parse, _VersionFile, file)
        except (OSError, ValueError) as error:
            cause = f"{file} is damaged, or cannot be read: {error!r}"
            return Record(key, pinned=pinned, error=cause)
        shared = {name: value for name, value in stored if name in Record.__annotations__}
        record = Record(key, pinned=pinned, **shared)
        try:
            record.files = with_retries(_files, self.path(key))
            with_retries(self.read_checkpoint if record.is_full else self.read_adapter, record)
        except Damaged as error:
            record.error = str(error)
        except OSError as error:
            logger.warning("version %s will be checked when it is first used: %s", key, error)
        return record

    def _acquire_lock(self) -> None:
        deadline = time.monotonic() + LOCK_WAIT_S
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"state_dir is in use: another graph has {self.root} open"
                    ) from None
                time.sleep(0.1)

    def _check_format(self) -> int | None:
        path = self.root / FORMAT_FILE
        try:
            found = _parse(_FormatFile, path).format if path.exists() else None
        except ValueError as error:
            raise SetupError(f"{path} is damaged: {error!r}") from error
        if found not in (None, 1, FORMAT):
            raise SetupError(f"{self.root} has format {found}; this rollgraph reads 1 and {FORMAT}")
        return found

    def _replace(self, path: Path, content: BaseModel) -> None:
        scratch = self.scratch_path()
        _write(scratch, _indented(content.model_dump()))
        scratch.replace(path)
        sync(path.parent)


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"state_dir cannot be used: {error}") from error


def _parse(kind: type[JsonFile], path: Path) -> JsonFile:
    """pydantic's own JSON reader would refuse some metadata that `json` has written."""
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise ValueError(str(invalid(error))) from None


def _slug(name: str) -> str:
    """A folder name that is safe, and distinct even where file names ignore case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[-48:].strip("-") or "x"
    return f"{readable}.{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _listing(folder: Path) -> list[Path]:
    return with_retries(lambda: sorted(folder.iterdir()))


def _files(folder: Path) -> frozenset[tuple[int, int]]:
    facts = (entry.stat() for entry in os.scandir(folder))
    return frozenset((one.st_ino, one.st_size) for one in facts)


def _indented(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _write(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
