"""Finds the URL at which Serve offers an application."""

import ray
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
from ray.dashboard.utils import get_address_for_submission_client


def application_url(app: str) -> str | None:
    """Only Serve's REST API tells, so a cluster with no dashboard gives None."""
    try:
        dashboard = get_address_for_submission_client(ray.get_runtime_context().gcs_address)
        details = ServeSubmissionClient(dashboard).get_serve_details()
        http, prefix = details["http_options"], details["applications"][app]["route_prefix"]
        scheme = "https" if http.get("ssl_certfile") else "http"
        return f"{scheme}://{http['host']}:{http['port']}{prefix.rstrip('/')}"
    except Exception:
        return None
