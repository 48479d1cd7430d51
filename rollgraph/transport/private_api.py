"""What rollgraph uses of Ray beyond its public API. Importing this does not import Ray."""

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


def serve_details(gcs_address: str) -> dict[str, Any]:
    """Only Serve's REST API tells its HTTP address, and only the dashboard's code finds that."""
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
    from ray.dashboard.utils import get_address_for_submission_client

    return ServeSubmissionClient(get_address_for_submission_client(gcs_address)).get_serve_details()
