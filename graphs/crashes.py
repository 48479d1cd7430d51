"""Notices a first start that cannot succeed, because a part on the head node keeps crashing.

The router tells callers of every other failure. It cannot tell of its own, and it would wait for
ever on the weights actor.
"""

import os
from pathlib import Path

from ray.exceptions import RayError

from rollgraph.process.log import LOG_FILE
from rollgraph.protocol import wire
from rollgraph.transport import private_api
from weights.model.info import SetupError

PARTS = (wire.ROUTER, wire.WEIGHTS, "ingress")  # A graph is ready without its listed models.
MAX_CRASHES = 2  # of one part; a single one may be bad luck, and Serve replaces the process


def check_start(application: str) -> None:
    """Raise the cause, if the graph is past hope."""
    try:
        deployments = private_api.serve_details()["applications"][application]["deployments"]
    except RayError:
        return  # Serve's controller is restarting.
    for name in deployments.keys() & PARTS:
        details = deployments[name]
        message = details["message"].strip()
        if details["status"] == "DEPLOY_FAILED":
            raise SetupError(f"rollgraph's {name} cannot start: {message}")
        # Serve never gives up on processes that die after their constructor has returned.
        crashes = len(details.get("recent_dead_replicas", ()))
        if crashes >= MAX_CRASHES and private_api.START_FAILURE not in message:
            raise SetupError(f"rollgraph's {name} crashes at each start: {_last_error()}")


def _last_error() -> str:
    lines = Path(os.environ[LOG_FILE]).read_text(errors="replace").splitlines()
    errors = [line.partition("rollgraph: ")[2] for line in lines if line.startswith("ERROR")]
    return errors[-1] if errors else "its process dies, as it would if memory ran out"
