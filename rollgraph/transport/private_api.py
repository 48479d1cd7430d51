"""What rollgraph uses of Ray beyond its public API. Importing this does not import Ray."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Ray asks cloud metadata addresses where it runs, unless its HOME has a file of this name.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
# Ray sets this in a job's process, and a cluster that is started there would take the job's config.
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# No argument of `ray.init` does what these do.
LOCAL_CLUSTER_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is 127.0.0.1
    "RAY_USAGE_STATS_REPORT_URL": "off",  # `ray start` reports once even with the stats off
}
# A deployment's status has no field for this, only these words in its message.
START_FAILURE = "failed to start"
# For Serve's controller, whose proxies inherit it. No option of Serve's adds middleware to them.
PROXY_ENV = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "rollgraph.transport.proxy.middlewares"}
PROXYS_PATHS = ("/-/routes", "/-/healthz")
PROXYS_HEADERS = frozenset([b"x-request-timeout-seconds", b"x-request-disconnect-disabled"])


def serve_details() -> dict[str, Any]:
    """`serve.status` leaves out the HTTP address."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return dict(client.get_serve_details())


class Proxy:
    """Serve's HTTP proxy, seen from a middleware. `app` is its own way to answer a request."""

    def __init__(self, app: Any) -> None:
        self.app = app

    def route(self, scope: Mapping[str, Any]) -> tuple[str, Any, Iterator[str]] | None:
        """The request's `root_path`, and its application's handle and paths.

        None if the proxy would do more than pass the request on, such as keep a timeout.
        """
        root_path = scope.get("root_path", "")
        path = scope["path"][len(root_path) :]
        has_orders = any(name in PROXYS_HEADERS for name, _ in scope["headers"])
        if path in PROXYS_PATHS or has_orders or self.app.request_timeout_s:
            return None
        if (match := self.app.proxy_router.match_route(path)) is None:
            return None
        prefix, handle, _ = match
        patterns = self.app.proxy_router.route_patterns.get(prefix, ())
        return root_path + prefix.removesuffix("/"), handle, (one.path for one in patterns)

    @contextlib.contextmanager
    def ongoing_request(self) -> Iterator[None]:
        """A proxy that is draining stays until these have ended."""
        self.app._ongoing_requests += 1
        try:
            yield
        finally:
            self.app._ongoing_requests -= 1


def around_proxy(app: Any, middleware: Callable[[Proxy], Any]) -> Any:
    """Put `middleware` inside Serve's own one, which gives each request its id."""
    from ray.serve._private.proxy import HTTPProxy

    if isinstance(app._app, HTTPProxy):  # With Serve's direct ingress, replicas come here too.
        app._app = middleware(Proxy(app._app))
    return app
