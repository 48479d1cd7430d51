import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import httpx
import pytest

from graphs.local import private_env
from rollgraph.process import imports
from rollgraph.process.children import temp_root

# Before Ray is imported: a private HOME and token, and nothing but loopback.
HOME = Path(tempfile.mkdtemp(prefix="rg", dir=temp_root()))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
os.environ.update(private_env(HOME), RAY_TMPDIR=str(HOME))
(HOME / "ray").mkdir()  # `cluster_utils` writes its address there, and assumes the folder
os.environ.pop("RAY_ADDRESS", None)
# Graphs run side by side here, and each would claim most of a GPU.
os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 0}'
# Two tests run at once, and a thread that spins for another would take their cores.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
pytest.register_assert_rewrite("tests.support")
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # workers import tests.support

with imports.for_good():
    from deployments.backends.pytorch.device import return_freed_memory
    from rollgraph.client.call import Call
    from tests.support import engines, families, graphs, memory, models, trainers

# Their graphs have three engines or a real model. Two at once would fill a machine's 24 GB.
LARGE_GRAPHS = ("test_mixed_graph", "test_real_images", "test_real_model")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups, and before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """A shared graph on Ray starts in one worker, and late: even idle, it slows every test."""

    def stage(item):
        needs = set(item.fixturenames) | ({"cluster"} if "on_ray" in item.name else set())
        shares_graph = "graph" in needs and "faulty" not in needs and "cluster" in needs
        return "mixed" in needs, shares_graph, "cluster" in needs

    items.sort(key=stage)
    for item in items:
        mixed, graph, _ = stage(item)
        is_large = mixed or item.path.stem in LARGE_GRAPHS
        group = "large" if is_large else "graph" if graph else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        if mixed or item.path.parent.name == "protocols":
            item.add_marker(pytest.mark.extended)


@pytest.fixture(scope="session", autouse=True)
def brisk():
    """This reaches only graphs in memory. Those on Ray have processes of their own."""
    with memory.brisk():
        yield


@pytest.fixture(scope="session", autouse=True)
def patient_http():
    """httpx gives up after 5 s, which a busy machine can take for any reply."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("get", "post"):
            patch.setattr(httpx, name, functools.partial(getattr(httpx, name), timeout=120))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with SmolLM2's tokenizer."""
    return models.Model(models.build(tmp_path_factory.mktemp("tiny"), "llama"))


@pytest.fixture(scope="session")
def micro(tmp_path_factory):
    """Smaller still, with a token for each byte: a graph starts on it in a moment."""
    return models.Model(models.build_micro(tmp_path_factory.mktemp("micro")))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the tiny model of a family, such as `family("qwen3_5")`."""
    return functools.cache(lambda name: families.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def smol():
    return models.Model(models.SMOL)


@pytest.fixture(scope="session")
def cluster():
    return_freed_memory()  # The engines' tests have left gigabytes of it.
    with graphs.Cluster(HOME) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def graph(cluster, tiny):
    """Two torch replicas. Tests share it, so each publishes to a policy of its own."""
    pools = [graphs.pool("cpu", replicas=2, max_sequences=16)]
    with cluster.deploy(model=tiny.source, keep_versions=3, pools=pools) as graph:
        graph.wait_for_replicas(2)
        yield graph


@pytest.fixture(scope="session")
def mixed(cluster, tiny):
    """A pool of each backend, named after it."""
    engines.need("vllm", "mlx_lm")
    options = {"vllm": {"max_lora_rank": 8, "max_loras": 3, "kv_cache_memory_bytes": 1 << 26}}
    pools = [
        graphs.pool(name, backend=name, max_sequences=16, engine=options.get(name, {}))
        for name in engines.ALL
    ]
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        graph.wait_for_replicas(3)
        yield graph


@pytest.fixture
def policy():
    return f"policy-{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["handle", "http"])
def client(request, graph):
    with graph.connect(request.param) as client:
        yield client


@pytest.fixture
def accepted(monkeypatch):
    """The prompts whose version this process has been told. A status may show them sooner."""
    heard, note = [], Call._note

    def noting(call, update):
        note(call, update)
        heard.extend(update.accepted)

    monkeypatch.setattr(Call, "_note", noting)
    return heard


@pytest.fixture
def new_trainer():
    with contextlib.ExitStack() as stack:

        def start():
            stack.callback((trainer := trainers.Trainer()).kill)
            return trainer

        yield start
