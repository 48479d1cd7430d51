"""Versions on disk. A version's folder appears whole, by one rename, or not at all."""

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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollgraph.process.log import get_logger
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Piece, TensorInfo
from weights.adapter import VersionKey, base_key
from weights.checkpoint import CheckpointWriter, Manifest, fault_in
from weights.disk import MISSING, with_retries
from weights.model.info import SetupError
from weights.store.runs import MAX_RUNS, RUNS_FILE, RUNS_JSON, Run

FORMAT = 1
WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
RECORD_FILE = "version.json"
POLICY_FILE = "policy.json"
PIN_FILE = "pinned"

logger = get_logger()


class Damaged(Exception):
    """What is on disk is not what was written."""


@dataclass
class Record:
    key: VersionKey
    digest: str = ""
    request_id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    created: float = field(default_factory=time.time)
    pinned: bool = False
    error: str | None = None
    base: int = 0  # the version whose full weights it runs on
    base_digest: str = ""
    run: int = 0  # the number of the run that made it

    @property
    def is_full(self) -> bool:
        return self.key == base_key(self.base)


@dataclass
class Policy:
    name: str
    last_number: int = 0  # the highest ever given out
    deleted_through: int = 0  # versions up to this one went with `delete_policy`
    records: dict[int, Record] = field(default_factory=dict)


class Store:
    """One base model's folder under `state_dir`, locked for as long as it is open."""

    def __init__(self, state_dir: Path, source: str, fingerprint: str, wait_s: float = 10) -> None:
        self.root = state_dir / _slug(source)
        self._fingerprint = fingerprint
        self._scratch = self.root / ".scratch"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self._lock = (self.root / ".lock").open("a")
            self._acquire(wait_s)
            self._check_format()
            shutil.rmtree(self._scratch, ignore_errors=True)  # what a crash left half done
            self._scratch.mkdir()
            if not (self.root / "format.json").exists():
                self._replace(self.root / "format.json", {"format": FORMAT, "model": source})
        except OSError as error:
            raise SetupError(f"state_dir cannot be used: {error}") from error

    def close(self) -> None:
        self._lock.close()

    def folder(self, key: VersionKey) -> Path:
        return self.root / _slug(key.policy) / f"v{key.number:06d}"

    def restore(self) -> dict[str, Policy]:
        """Everything on disk. A damaged version is kept, with its `error` set."""
        policies = {}
        for folder in _listing(self.root):
            if folder.is_dir() and not folder.name.startswith(".") and _listing(folder):
                policy = self._restore_policy(folder)
                policies[policy.name] = policy
        return policies

    def read_runs(self) -> list[Run]:
        """Oldest first. Without them, clients from before a restart are asked to connect again."""
        try:
            return RUNS_JSON.validate_python(
                json.loads((self.root / RUNS_FILE).read_bytes())["runs"]
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return []

    def write_runs(self, runs: list[Run]) -> None:
        self._replace(self.root / RUNS_FILE, {"runs": RUNS_JSON.dump_python(runs[-MAX_RUNS:])})

    def scratch_folder(self) -> Path:
        return self._scratch / uuid.uuid4().hex

    def write(self, record: Record, config: dict[str, Any], buffer: Buffer) -> None:
        """Set the record's digest and store the adapter. It is durable when this returns."""
        record.digest = hashlib.sha256(buffer.data).hexdigest()
        draft, config_bytes = self.scratch_folder(), _json(config)
        try:
            draft.mkdir()
            _write(draft / WEIGHTS_FILE, buffer.data)
            _write(draft / CONFIG_FILE, config_bytes)
            self._commit(record, draft, config_bytes)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def write_full(self, record: Record, draft: CheckpointWriter) -> None:
        """The same, for full weights."""
        record.base = record.key.number
        record.digest = record.base_digest = draft.manifest.digest
        try:
            for file in draft.finish():
                _sync(file)
            self._commit(record, draft.folder, draft.manifest.config.encode())
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)

    def read(self, record: Record) -> tuple[dict[str, Any], Buffer]:
        with self._reading(record) as folder:
            config = (folder / CONFIG_FILE).read_bytes()
            buffer = np.fromfile(folder / WEIGHTS_FILE, np.uint8)
            self._check_facts(record, config, CONFIG_FILE)
            if hashlib.sha256(buffer.data).hexdigest() != record.digest:
                raise Damaged(f"{folder / WEIGHTS_FILE} is damaged: its digest has changed")
            return json.loads(config), buffer

    def read_manifest(self, record: Record) -> Manifest:
        with self._reading(record) as folder:
            manifest = Manifest.read(folder)
            self._check_facts(record, manifest.config.encode(), "config.json")
            if manifest.digest != record.digest:
                raise Damaged(f"{folder} is damaged: its list of tensors has changed")
            manifest.check_sizes(folder)
            return manifest

    def read_pieces(self, part: Manifest, pieces: list[Piece], record: Record) -> Buffer:
        with self._reading(record) as folder:
            return part.gather(folder, pieces)

    def check_tensors(self, tensors: list[TensorInfo], record: Record) -> None:
        with self._reading(record) as folder:
            for tensor in tensors:
                if fault := fault_in(folder, tensor):
                    raise Damaged(f"{folder} is damaged: {tensor.name} {fault}")

    def write_policy(self, policy: Policy) -> None:
        folder = self.root / _slug(policy.name)
        folder.mkdir(exist_ok=True)
        _sync(self.root)
        facts = {"name": policy.name, "deleted_through": policy.deleted_through}
        self._replace(folder / POLICY_FILE, facts)

    def set_pinned(self, key: VersionKey, pinned: bool) -> None:
        if pinned:
            (self.folder(key) / PIN_FILE).touch()
        else:
            (self.folder(key) / PIN_FILE).unlink(missing_ok=True)
        _sync(self.folder(key))

    def remove(self, key: VersionKey) -> None:
        doomed = self._scratch / uuid.uuid4().hex
        if self.folder(key).exists():
            self.folder(key).rename(doomed)
            shutil.rmtree(doomed)

    def _commit(self, record: Record, draft: Path, config: bytes) -> None:
        facts = {
            "policy": record.key.policy,
            "number": record.key.number,
            "digest": record.digest,
            "config_digest": hashlib.sha256(config).hexdigest(),
            "base_fingerprint": self._fingerprint,
            "base": record.base,
            "base_digest": record.base_digest,
            "request_id": record.request_id,
            "metadata": record.metadata,
            "created": record.created,
            "run": record.run,
        }
        final = self.folder(record.key)
        if not (final.parent / POLICY_FILE).exists():
            self.write_policy(Policy(record.key.policy))
        # Indented, deeply nested metadata would take many times its size.
        _write(draft / RECORD_FILE, json.dumps(facts).encode())
        _sync(draft)
        draft.rename(final)
        try:
            _sync(final.parent)
        except OSError:  # the caller is told that it failed, so it must not come back
            final.rename(draft)
            raise

    @contextlib.contextmanager
    def _reading(self, record: Record) -> Iterator[Path]:
        """Any other `OSError` is raised as it is: it says nothing about what is on disk."""
        try:
            yield self.folder(record.key)
        except (*MISSING, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self.folder(record.key)} is damaged: {error!r}") from error

    def _check_facts(self, record: Record, config: bytes, config_file: str) -> None:
        folder = self.folder(record.key)
        facts = json.loads((folder / RECORD_FILE).read_bytes())
        if facts["base_fingerprint"] != self._fingerprint:
            raise Damaged(f"{folder} was made for other base model weights")
        if (facts["policy"], facts["number"]) != record.key:
            raise Damaged(f"{folder} holds {facts['policy']}@{facts['number']}")
        if hashlib.sha256(config).hexdigest() != facts["config_digest"]:
            raise Damaged(f"{folder / config_file} is damaged: its digest has changed")

    def _restore_policy(self, folder: Path) -> Policy:
        try:
            facts = json.loads(with_retries((folder / POLICY_FILE).read_bytes))
            through = int(facts["deleted_through"])
            policy = Policy(facts["name"], through, through)
            if _slug(policy.name) != folder.name:
                raise ValueError(f"it names the policy {policy.name!r}")
        except (OSError, ValueError, KeyError, TypeError) as error:
            # Guessing could reuse a number, or bring a deleted version back.
            raise SetupError(
                f"{folder / POLICY_FILE} is damaged ({error!r}): restore it, or move {folder} away"
            ) from error
        numbers = [int(p.name[1:]) for p in _listing(folder) if re.fullmatch(r"v\d{6,}", p.name)]
        for number in sorted(numbers):
            policy.last_number = max(policy.last_number, number)
            policy.records[number] = self._restore_record(VersionKey(policy.name, number))
        return policy

    def _restore_record(self, key: VersionKey) -> Record:
        folder = self.folder(key)
        record = Record(key, pinned=(folder / PIN_FILE).exists())
        try:
            facts = json.loads(with_retries((folder / RECORD_FILE).read_bytes))
            record.digest, record.request_id = str(facts["digest"]), str(facts["request_id"])
            record.metadata, record.created = (
                dict(facts["metadata"]),
                float(facts.get("created", 0)),
            )
            record.base, record.base_digest = int(facts["base"]), str(facts["base_digest"])
            record.run = int(facts.get("run", 0))
        except (OSError, ValueError, KeyError, TypeError) as error:
            record.error = f"{folder / RECORD_FILE} is damaged, or cannot be read: {error!r}"
            return record
        try:
            with_retries(self.read_manifest if record.is_full else self.read, record)
        except Damaged as error:
            record.error = str(error)
        except OSError as error:
            logger.warning("version %s will be checked when it is first used: %s", key, error)
        return record

    def _acquire(self, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s  # the actor that this one replaces may be exiting
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"state_dir is in use: another graph has {self.root} open"
                    ) from None
                time.sleep(0.1)

    def _check_format(self) -> None:
        path = self.root / "format.json"
        try:
            found = json.loads(path.read_bytes())["format"] if path.exists() else FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{path} is damaged: {error!r}") from error
        if found != FORMAT:
            raise SetupError(f"{self.root} has format {found}; this rollgraph reads {FORMAT}")

    def _replace(self, path: Path, content: dict[str, Any]) -> None:
        draft = self._scratch / uuid.uuid4().hex
        _write(draft, _json(content))
        draft.replace(path)
        _sync(path.parent)


def _slug(name: str) -> str:
    """A folder name that is safe, and distinct even where file names ignore case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[-48:].strip("-") or "x"
    return f"{readable}.{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _listing(folder: Path) -> list[Path]:
    return with_retries(lambda: sorted(folder.iterdir()))


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _write(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
