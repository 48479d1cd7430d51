"""A local graph whose router crashes at each start fails soon, and says why."""

import asyncio
import os
import re
import shutil
import signal
import sys

import pytest
from ray import serve

import rollgraph
from graphs.crashes import check_start
from rollgraph.process.log import LOG_FILE
from tests.support.graphs import eventually
from weights.model.info import SetupError

pytestmark = pytest.mark.extended

BROKEN_ROUTER = """
import sys
if "graphs.cluster.forks" in sys.orig_argv:
    from deployments.router import deployment
    deployment.Scheduler = lambda **_: 1 / 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the fault goes in through the fork server")
def test_start_names_the_error_of_the_routers_constructor(micro, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_ROUTER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(rollgraph.Unavailable, match="router cannot start") as raised:
        rollgraph.start(micro.source)
    assert "ZeroDivisionError" in str(raised.value)
    shutil.rmtree(re.search(r"The logs are kept in (\S+)", str(raised.value))[1])


@pytest.mark.parametrize(
    ("logged", "cause"),
    [("", "its process dies"), ("ERROR 12:00 rollgraph: a task crashed\n", "a task crashed")],
)
def test_a_part_that_dies_after_its_constructor(cluster, tmp_path, monkeypatch, logged, cause):
    @serve.deployment(name="router", health_check_period_s=0.1, ray_actor_options={"num_cpus": 0})
    class Doomed:
        checks = 0

        async def check_health(self):
            self.checks += 1
            if self.checks == 3:
                asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGKILL)

    def failure():
        try:
            check_start("doomed")
        except SetupError as error:
            return str(error)

    (tmp_path / "log").write_text(logged)
    monkeypatch.setenv(LOG_FILE, str(tmp_path / "log"))
    target = serve.RunTarget(Doomed.bind(), name="doomed", route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)
    try:
        assert f"router crashes at each start: {cause}" in eventually(failure)
    finally:
        serve.delete("doomed")
