"""What the private cluster uses of Ray beyond its public API. Importing this does not import Ray.

tests/unit/test_cluster.py fails when one of these moves.
"""

import contextlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Ray's timers wake an idle machine, and stall the threads of a busy engine. None of those that are
# slowed here watches for the death of a process or a node.
QUIET_ENV = {
    # Nobody can read a private cluster's metrics or its record of tasks.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60",
    "RAY_SERVE_REPLICA_UTILIZATION_REPORT_INTERVAL_S": "60",
    "RAY_SERVE_REPLICA_MAX_PROCESSING_LATENCY_REPORT_INTERVAL_S": "60",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "3600",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
    # Housekeeping, which Ray does five or ten times a second.
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    # The agents learn of the raylet's death from a pipe, and need not poll.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    # Ray would start a worker for each CPU, and a graph needs six or so.
    "RAY_prestart_worker_first_driver": "0",
}
ONE_NODE_ENV = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # as in serve_config.yaml
    # These serve only an autoscaler and other nodes.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
}


def worker_script() -> str:
    spec = find_spec("ray")
    assert spec and spec.origin
    return str(Path(spec.origin).parent / "_private" / "workers" / "default_worker.py")


@contextlib.contextmanager
def lean_node(worker: str) -> Iterator[None]:
    """A node that starts in this block runs the script `worker` for each of its workers.

    It has no autoscaler, log monitor or dashboard. Even with `include_dashboard=False`, Ray would
    start the dashboard's process, for its usage statistics, and wait for it.
    """
    from ray._private import node, ray_constants

    usual = node.Node

    class LeanNode(usual):  # type: ignore[misc,valid-type]
        def __init__(self, ray_params: Any, **options: Any) -> None:
            ray_params.update(worker_path=worker, no_monitor=True, include_log_monitor=False)
            super().__init__(ray_params, **options)

        def start_api_server(self, **_: Any) -> None:
            # The node's agent logs an error each second until it finds this. It names no host.
            key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
            self.get_gcs_client().internal_kv_put(key.encode(), b"http://", True, namespace)

    node.Node = LeanNode  # type: ignore[misc,assignment]
    try:
        yield
    finally:
        node.Node = usual  # type: ignore[misc]
