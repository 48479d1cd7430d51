"""The real router, weights actor, ingress and replicas in this process, with no Ray cluster.

Each deployment has an event loop on a thread of its own. Calls between them are pickled, as Ray's
are, and a deployment that is killed is replaced, as by Serve. The ingress listens on loopback.
There is no autoscaler: a pool has its `min_replicas`.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import itertools
import math
import pickle
import socket
import tempfile
import threading
import time
import uuid
import weakref
from pathlib import Path

import pytest
import uvicorn
from ray.exceptions import ObjectLostError
from transformers import PreTrainedModel

import rollgraph
from deployments.config import load
from deployments.ingress.app import Ingress
from deployments.ingress.auth import key_digests
from deployments.replica.deployment import Replica
from deployments.router.deployment import Router
from deployments.settings import resolve
from rollgraph.client.connect import ready_client
from rollgraph.errors import RollgraphError
from rollgraph.protocol import wire
from rollgraph.transport.runtime import HandleTransport, Remote
from tests.support.graphs import BaseGraph, eventually, pool
from weights.actor import WeightsActor

HEALTH_CHECK_S = 0.1
NODE = {"NodeID": "node", "Alive": True, "Resources": {"CPU": 2}, "Labels": {}}

_building = threading.RLock()
_processes = weakref.WeakValueDictionary()  # by id, so that a pickled reference finds its owner


def _one_at_a_time(name):
    """While transformers builds a model, it changes defaults of torch that all threads share."""
    build = getattr(PreTrainedModel, name).__func__

    @functools.wraps(build)
    def locked(*args, **kwargs):
        with _building:
            return build(*args, **kwargs)

    setattr(PreTrainedModel, name, classmethod(locked))


_one_at_a_time("from_pretrained")
_one_at_a_time("_from_config")


class Reference:
    """An object that dies with the process which owns it."""

    def __init__(self, owner, value):
        self._owner, self._value, self._id = owner, value, uuid.uuid4()

    def __eq__(self, other):
        return self._id == other._id

    def __hash__(self):
        return hash(self._id)

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        if not getattr(_processes.get(self._owner), "alive", False):
            raise ObjectLostError(self._id.hex, b"", "")
        return self._value


class Runtime:
    """A process, as the code inside it sees it. A client has one too."""

    node_id = NODE["NodeID"]

    def __init__(self, graph):
        self.graph, self.alive, self.replica_id = graph, True, uuid.uuid4().hex[:8]
        _processes[self.replica_id] = self

    def remote(self, deployment):
        return _Remote(self, deployment)

    def put(self, value):
        return Reference(self.replica_id, value)

    async def run_apart(self, function, *args):
        return await asyncio.to_thread(function, *args)

    def nodes(self):
        return [NODE]

    def url(self):
        return self.graph.url


class _Remote(Remote):
    def __init__(self, runtime, deployment):
        super().__init__(runtime)
        self._deployment = deployment

    async def call(self, method, *args):
        if not self._runtime.alive:  # a killed process sends nothing while its tasks unwind
            raise asyncio.CancelledError
        graph, name = self._runtime.graph, self._deployment
        while not (target := graph.ready_process(name)):  # Serve queues the call meanwhile
            if name not in graph.deployments:
                raise wire.Disconnected("no such application runs on this cluster")
            await asyncio.sleep(0.01)
        if graph.intercept:
            await graph.intercept(name, method, args)
        reply = pickle.loads(await asyncio.wrap_future(target.submit(method, pickle.dumps(args))))
        if isinstance(reply, RollgraphError):
            raise reply
        return reply

    def tell(self, method, *args):
        if self._runtime.alive and (target := self._runtime.graph.ready_process(self._deployment)):
            target.submit(method, pickle.dumps(args))


class Process(Runtime):
    """One replica of a deployment. `instance` is the deployment's object, once it has started."""

    def __init__(self, graph, deployment, kind, args):
        super().__init__(graph)
        self.deployment, self.kind, self.args = deployment, kind, args
        self.instance, self.loop = None, asyncio.new_event_loop()
        self._pending, self._lock, self._killed = set(), threading.RLock(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=deployment, daemon=True)
        self._thread.start()

    def submit(self, method, pickled_args):
        reply = concurrent.futures.Future()
        with self._lock:
            if not self.alive:
                self._answer(reply, self._gone())
                return reply
            self._pending.add(reply)
            work = self._handle(method, pickled_args, reply)
            task = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self.loop)

        def done(_):
            with self._lock:
                self._pending.discard(reply)
                if reply.cancelled() and self.alive:
                    task.cancel()

        reply.add_done_callback(done)
        return reply

    def kill(self):
        with self._lock:
            if self.alive:
                self.alive = False
                for reply in list(self._pending):
                    self._answer(reply, self._gone())
                self.loop.call_soon_threadsafe(self._killed.set)
        self._thread.join()

    async def _handle(self, method, pickled_args, reply):
        try:
            result = await self.instance.invoke(method, *pickle.loads(pickled_args))
        except asyncio.CancelledError:
            result = self._gone()
        except Exception as error:
            result = RollgraphError(f"rollgraph's {self.deployment}: {error!r}")
        self._answer(reply, result)

    def _answer(self, reply, result):
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            reply.set_result(pickle.dumps(result))

    def _gone(self):
        return wire.Disconnected(f"rollgraph's {self.deployment} went away")

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._live())

    async def _live(self):
        instance = object.__new__(self.kind)
        serving = asyncio.create_task(self._serve(instance))
        await self._killed.wait()
        serving.cancel()
        # What the system would take back from a process that has died.
        if store := getattr(instance, "_store", None):
            store._folder.close()
        if runner := getattr(instance, "_engine_loop", None):
            runner.stop(5)
            instance._weight_files.close()

    async def _serve(self, instance):
        if inspect.isawaitable(starting := instance.__init__(self, *self.args)):
            await starting
        self.instance = instance
        if isinstance(instance, Ingress):
            return await self._listen(instance.__serve_build_asgi_app__())
        try:
            while hasattr(instance, "check_health"):
                await asyncio.sleep(HEALTH_CHECK_S)
                await instance.check_health()
        except RuntimeError:
            threading.Thread(target=self.graph.replace, args=[self]).start()

    async def _listen(self, app):
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        try:
            await server.serve([self.graph.listener.dup()])
        finally:
            for listening in server.servers:
                listening.close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)


class _Paced:
    """A backend that takes only as many steps as its graph allows."""

    def __init__(self, backend, graph):
        self._backend, self._graph = backend, graph

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def step(self):
        if self._graph.steps_left <= 0:
            time.sleep(0.002)
            return []
        self._graph.steps_left -= 1
        return self._backend.step()


class Graph(BaseGraph):
    """Like the graph on Ray. Two attributes let a test set the order of events without a clock.

    `steps_left` is how many more steps the engines may take between them; at 0 they stand still,
    and still obey orders. `intercept(deployment, method, args)` is awaited before each call.
    """

    def __init__(self, config, replica=Replica):
        super().__init__(config)
        self.steps_left, self.intercept = math.inf, None
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.deployments, self._changing = {}, threading.Lock()
        graph = self

        class PacedReplica(replica):
            def __del__(self):
                """The real one is a coroutine for Serve, which the collector cannot run."""

            def wrap_backend(self, backend):
                return _Paced(super().wrap_backend(backend), graph)

        self._replica, self._config = PacedReplica, config
        self.restart()

    def restart(self, **changes):
        """End every process, and start the graph again at the same address, as a new cluster."""
        self._stop()
        self._config = self._config | changes
        models = resolve(load(self._config), Path.cwd(), cluster_has_gpus=False)
        wanted = [("ingress", Ingress, (models, key_digests()), 1)]
        for model in models:
            suffix = wire.suffix(model.listed)
            wanted.append((wire.WEIGHTS + suffix, WeightsActor, (model,), 1))
            wanted.append((wire.ROUTER + suffix, Router, (model,), 1))
            for own in model.pools:
                wanted.append((own.deployment, self._replica, (model, own), own.min_replicas))
        with self._changing:
            self.deployments = {name: [] for name, *_ in wanted}
            for name, kind, args, count in wanted:
                self.deployments[name] += [Process(self, name, kind, args) for _ in range(count)]

    def ready_process(self, deployment):
        processes = self.deployments.get(deployment, ())
        return next((one for one in processes if one.alive and one.instance), None)

    def instance(self, deployment):
        """The object of a deployment, such as `router`, to look into or to inject a fault."""
        return eventually(lambda: self.ready_process(deployment)).instance

    def connect(self, transport="handle", **options):
        if transport == "http":
            return rollgraph.connect(self.url, **options)
        return rollgraph.Client(self.connect_async(transport, **options))

    async def connect_async(self, transport="handle", model=None, policy="default", timeout_s=None):
        if transport == "http":
            return await rollgraph.connect_async(self.url, model=model, policy=policy)
        return await ready_client(HandleTransport(Runtime(self)), model, policy, timeout_s)

    def kill(self, part):
        """Kill `router`, `weights`, `ingress` or a replica from the status. Another one starts."""
        if isinstance(part, str):
            [process] = self.deployments[part]
        else:
            [process] = [one for one in self._all() if part["id"].endswith(one.replica_id)]
        self.replace(process)

    def replace(self, process):
        with self._changing:
            process.kill()
            if process in (siblings := self.deployments.get(process.deployment, [])):
                successor = Process(self, process.deployment, process.kind, process.args)
                siblings[siblings.index(process)] = successor

    def close(self):
        super().close()
        self._stop()
        self.listener.close()

    def _all(self):
        return list(itertools.chain(*self.deployments.values()))

    def _stop(self):
        with self._changing:
            processes, self.deployments = self._all(), {}
            for process in processes:  # the ingress is first, so that callers see only silence
                process.kill()


@contextlib.contextmanager
def brisk():
    """The graph spaces its messages out to save Serve's calls, which cost nothing here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deployments.replica.link.BUSY_REPORT_S", 0.05)
        patch.setattr("deployments.replica.link.REPORT_GAP_S", 0.002)
        patch.setattr("deployments.replica.outputs.QUIET_S", 0)
        patch.setattr("deployments.router.leases.RELEASE_GAP_S", 0.01)
        patch.setattr("deployments.router.fleet.weight_sync.LINGER_S", 1)
        patch.setattr("deployments.router.deployment.REVIEW_S", 0.1)
        patch.setattr("rollgraph.client.connect.POLL_S", 0.02)
        patch.setattr("rollgraph.transport.streams.LIVENESS_CHECK_S", 0.1)
        yield


@contextlib.contextmanager
def deploy(replica=Replica, **config):
    """A graph with one torch replica, unless `pools` says otherwise."""
    with tempfile.TemporaryDirectory() as state_dir:
        graph = Graph(
            {"state_dir": state_dir, "dtype": "float32", "pools": [pool("cpu")], **config}, replica
        )
        try:
            yield graph
        finally:
            graph.close()
