"""A real Ray cluster for the tests, and graphs deployed on it."""

import contextlib
import ctypes.util
import itertools
import json
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx
import ray
from ray import serve
from ray.cluster_utils import Cluster as RayCluster

import rollgraph
from deployments.config import load
from deployments.replica.deployment import Replica
from graphs.cluster import stand_in
from graphs.cluster.forks import ForkServer
from graphs.cluster.local import use_stand_ins
from graphs.cluster.private_api import QUIET_ENV
from graphs.local import free_port
from graphs.rollout import bind
from rollgraph import Group, Rollout, Span
from rollgraph.transport.private_api import PROXY_ENV

ENDLESS = {"ignore_eos": True, "max_tokens": 2000}


def pool(name, **settings):
    return {"name": name, "backend": "torch", "num_cpus": 1, **settings}


def with_openblas():
    """A pool's `runtime_env`, under which MLX's CPU build runs a real model ten times as fast."""
    variables = {"LD_PRELOAD": ctypes.util.find_library("openblas") or ""}
    return {"py_executable": sys.executable, "env_vars": variables}


def eventually(probe, timeout_s=90):
    """The first true value that `probe` gives."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.005
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s := min(0.5, pause_s * 1.2))
    return value


class _Nodes(RayCluster):
    """Their workers are forks, as `rollgraph serve`'s are. The tests of `serve run` start cold."""

    def add_node(self, **options):
        with mock.patch.dict(os.environ, QUIET_ENV | PROXY_ENV):
            return super().add_node(worker_path=stand_in.__file__, no_monitor=True, **options)


class Cluster:
    def __init__(self, home):
        self.home, self._names = home, itertools.count()

    def __enter__(self):
        head = {"num_cpus": 16, "temp_dir": str(self.home), "object_store_memory": 1 << 30}
        path = use_stand_ins(self.home)
        with mock.patch.dict(os.environ, QUIET_ENV | PROXY_ENV):
            self._forks = ForkServer(path)
        self.ray = _Nodes(initialize_head=True, head_node_args={**head, "include_dashboard": False})
        self.address = self.ray.address
        ray.init(self.address, logging_level=logging.WARNING)
        self.port = free_port()
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": "127.0.0.1", "port": self.port},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
        self._forks.wait()
        return self

    def __exit__(self, *_):
        ray.shutdown()
        self.ray.shutdown()
        self._forks.close()

    @contextlib.contextmanager
    def deploy(self, replica=Replica, **config):
        config = {"dtype": "float32", "state_dir": tempfile.mkdtemp(dir=self.home), **config}
        graph = Graph(f"app{next(self._names)}", self.port, replica, config)
        try:
            yield graph
        finally:
            graph.close()


class BaseGraph:
    """What tests ask of a graph, on Ray or in memory."""

    def __init__(self, config):
        self.state_dir = Path(config["state_dir"])
        self._client = None

    @property
    def client(self):
        self._client = self._client or self.connect(timeout_s=300)
        return self._client

    def replicas(self, pool=None):
        replicas = self.client.status()["replicas"]
        return [r for r in replicas if r["state"] == "ready" and pool in (None, r["pool"])]

    def wait_for_replicas(self, count):
        def ready():
            assert not [p for p in self.client.status()["pools"] if p["state"] == "failed"]
            return len(self.replicas()) == count

        eventually(ready, 300)

    def running(self):
        return sum(replica["running"] for replica in self.replicas())

    def is_idle(self):
        """No work anywhere, no cache slot in use, and no version held."""
        status = self.client.status()
        used = [r["running"] + r["stats"].get("cache_tokens_used", 0) for r in status["replicas"]]
        leases = status["weights"]["leases"] if status["weights"] else 1
        return not (any(used) or status["queued"] or leases)

    def close(self):
        if self._client:
            self._client.close()


class Graph(BaseGraph):
    def __init__(self, app, port, replica, config):
        self.app, self.url = app, f"http://127.0.0.1:{port}/{app}"
        super().__init__(config)
        application = bind(load(config), Path.cwd(), replica)
        target = serve.RunTarget(application, name=self.app, route_prefix=f"/{self.app}")
        serve.run_many([target], wait_for_applications_running=False)

    def connect(self, transport="handle", **options):
        return rollgraph.connect(self.url if transport == "http" else None, app=self.app, **options)

    def connect_async(self, transport="handle", **options):
        address = self.url if transport == "http" else None
        return rollgraph.connect_async(address, app=self.app, **options)

    def kill(self, part):
        """Kill the process of one of this graph's replicas, or of its `router` or `weights`."""
        facts = eventually(lambda: self.client.status()[part]) if isinstance(part, str) else part
        os.kill(facts["pid"], signal.SIGKILL)

    def close(self):
        super().close()
        serve.delete(self.app)


class Stream:
    """A streamed completion, gathered into a group."""

    def __init__(self, graph, **body):
        self._group = Group(
            index=0,
            prompt_token_ids=body["prompt"],
            policy="",
            options={},
            logprobs_mode="processed",
            rollouts=[Rollout() for _ in range(body.get("n", 1))],
        )
        body |= {"stream": True, "logprobs": 0, "return_token_ids": True}
        self._request = httpx.stream("POST", f"{graph.url}/v1/completions", json=body, timeout=200)

    def __enter__(self):
        self._lines = self._request.__enter__().raise_for_status().iter_lines()
        return self

    def __exit__(self, *error):
        self._request.__exit__(*error)

    def read(self, count):
        """Until every choice has `count` tokens, or the stream ends."""
        for line in self._lines:
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                rollout = self._group.rollouts[choice["index"]]
                assert not rollout.finish_reason
                rollout.token_ids += choice["token_ids"]
                rollout.logprobs += choice["logprobs"]["token_logprobs"]
                rollout.text += choice["text"]
                rollout.finish_reason = choice["finish_reason"]
                for span in choice.get("weight_versions", ()):
                    rollout.weight_versions.append(
                        Span(int(span["version"]), span["start"], span["end"], "")
                    )
            if all(len(rollout.token_ids) >= count for rollout in self._group.rollouts):
                return

    def finish(self):
        self.read(float("inf"))
        return self._group


def replicas_of(group):
    return {span.replica for rollout in group.rollouts for span in rollout.weight_versions}
