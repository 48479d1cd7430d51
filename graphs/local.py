"""The child process of `rollgraph.start`: a private Ray cluster that runs one graph.

It reads its config from standard input, and answers with its URL. An error may follow, until the
parent says that the graph is ready. It stops at any other line, or when the input closes, which it
does if the parent dies.
"""

import asyncio
import contextlib
import json
import os
import secrets
import select
import site
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphs.cluster.local import LocalCluster
from rollgraph.client.start import READY
from rollgraph.process import imports, temporary
from rollgraph.protocol import wire
from rollgraph.transport import private_api
from weights.model.info import SetupError

if TYPE_CHECKING:
    from deployments.config import GraphConfig

APPLICATION = "rollgraph"
WATCH_S = 2.0
SAVE_S = 10.0
_PATHS = (
    *("model", "adapter", "state_dir", "weights_dir", "chat_template", "adapter_roots"),
    *("adapters", "steering_datasets", "models", "pools"),
)


def private_env(home: Path) -> dict[str, str]:
    """The environment of a Ray cluster that has its own token and contacts only loopback."""
    (home / private_api.BOOTSTRAP_FILE).write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": cache,  # downloaded models stay where they are
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(site.getuserbase()),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        **private_api.LOCAL_CLUSTER_ENV,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use this interpreter as it is
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def free_port() -> int:
    """Between the ports of Ray's workers and those that its agents get from the system."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _check_free(host: str, port: int) -> None:
    """Serve would try for a minute, and then not say why."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise SetupError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _expanded(args: Any) -> Any:
    """With `~` spelled out in the paths."""
    if isinstance(args, str):
        return os.path.expanduser(args)
    if isinstance(args, list):
        return [_expanded(item) for item in args]
    if isinstance(args, dict):
        return {key: _expanded(value) if key in _PATHS else value for key, value in args.items()}
    return args


def main() -> None:
    order = json.loads(sys.stdin.readline())
    answer = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever else is printed goes to the log
    folder = Path.cwd()
    temporary.hold(folder)
    # HOME stays the user's: only Ray's dashboard needs another, and this cluster has none.
    os.environ.update(private_env(folder), HOME=str(Path.home()), RAY_TMPDIR=str(folder))
    os.environ.update(private_api.PROXY_ENV)
    os.environ.pop(private_api.JOB_CONFIG_VARIABLE, None)
    with LocalCluster(folder) as cluster:
        try:
            url, listed = _deploy(cluster, folder, order)
            print(json.dumps({"url": url}), file=answer)
            _watch_start()
        except SetupError as error:
            print(json.dumps({"error": str(error)}), file=answer)
            sys.stdin.readline()  # The parent keeps the logs first.
            return
        if sys.stdin.readline().strip() == READY:
            sys.stdin.readline()
            asyncio.run(_save_history(listed))


def _deploy(cluster: LocalCluster, folder: Path, order: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns the graph's URL, and the names of its listed models."""
    with imports.for_good():  # Only now: Ray reads the environment as it is imported.
        import ray
        from ray import serve

        from deployments.config import load
        from deployments.settings import has_gpus
        from graphs.engine_flags import with_engine_flags
        from graphs.rollout import bind

    args = _expanded({"state_dir": str(folder / "state"), **order["args"]})
    config = load(args)
    host, port = order["host"], order["port"] or free_port()
    _check_free(host, port)
    cluster.start()
    gpus = has_gpus(ray.nodes())
    if order["flags"]:
        config = load(with_engine_flags(args, config, order["flags"], gpus))
    target = serve.RunTarget(bind(config, Path(order["cwd"])), name=APPLICATION)
    if gpus or not _is_all_torch_on_cpu(config):
        cluster.do_without_forks()
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
    cluster.wait_for_imports()
    serve.run_many([target], wait_for_applications_running=False)
    near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{near}]:{port}" if ":" in near else f"http://{near}:{port}"
    return url, [own.model for own in config.listed_configs()]


def _is_all_torch_on_cpu(config: "GraphConfig") -> bool:
    """On a machine with no GPU. The other engines must set up their libraries themselves."""
    return all(
        own.backend_of(pool).backend in ("auto", "torch")
        and pool.engine.get("device") in (None, "cpu")
        for own in (config, *config.listed_configs())
        for pool in own.pools
    )


def _watch_start() -> None:
    """Until the parent's next line. Raises if the graph will never be ready."""
    from graphs.crashes import check_start

    while not select.select([sys.stdin], [], [], WATCH_S)[0]:
        check_start(APPLICATION)


async def _save_history(listed: list[str]) -> None:
    """Ray's shutdown kills the routers, which would lose the end of their records."""
    from rollgraph.transport.runtime import HandleTransport
    from rollgraph.transport.serve import ServeRuntime

    routers = [HandleTransport(ServeRuntime(APPLICATION), name) for name in (None, *listed)]
    calls = [router.call(wire.SAVE_HISTORY, None) for router in routers]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), SAVE_S)


if __name__ == "__main__":
    main()
