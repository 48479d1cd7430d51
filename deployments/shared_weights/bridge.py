"""A replica's side of shared weights: the bridge file, and the end of a trainer's step."""

import json
import os
from pathlib import Path
from typing import Any

from deployments.backends.scratch import scratch_folder
from deployments.settings import GraphSettings, PoolSettings
from rollgraph.shared_weights.bridge import locked
from weights.model.info import SetupError


def write_bridge_file(settings: GraphSettings, pool: PoolSettings, facts: dict[str, Any]) -> str:
    """Only the unannounced mode puts it where Atropos's trainer looks."""
    if pool.shared_weights == "announced":
        file = scratch_folder() / "bridge.json"
    else:
        usual = Path(os.environ.get("LOGDIR", ".")) / "vllm_bridge_config.json"
        file = settings.base / (
            pool.bridge_file or os.environ.get("VLLM_BRIDGE_CONFIG_PATH") or usual
        )
    if _run_of(file) == settings.run:  # it would serve the untrained weights, without a word
        raise SetupError(
            "the replica that shared its weights was lost, and the trainer has the only copy: "
            "save it, and start the graph again from that"
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        draft.touch(0o600)  # its handles let a reader change the weights
        draft.write_text(json.dumps({**facts, "run": settings.run}))
        draft.replace(file)
    except OSError as error:
        raise SetupError(f"bridge_file cannot be written: {error}") from error
    return str(file)


def await_step(bridge_file: str) -> int | None:
    """Blocks until the trainer has finished or died. Returns the version that it made."""
    with locked(bridge_file) as outcome:
        outcome.seek(0)
        return int(text) if (text := outcome.read()).isdigit() else None


def _run_of(file: Path) -> str | None:
    try:
        return str(json.loads(file.read_bytes())["run"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
