"""Mistakes in a config are named, and what it asks for reaches the deployments."""

import re

import pytest
import yaml

from benchmarks.server import ROOT
from deployments.backends import BACKENDS, best_for_this_node
from deployments.backends.base import EngineSpec
from deployments.config import load
from deployments.settings import resolve
from graphs.rollout import _pool_options
from tests.support.graphs import pool
from weights.model.describe import describe
from weights.model.info import SetupError


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "model"),
        ({"dtype": "fp16"}, "dtype.*'float16'"),
        ({"keep_versions": 0}, "keep_versions"),
        ({"pools": []}, "pools"),
        ({"pools": [{"replica": 2}]}, r"pools\.0\.replica: unknown key; did you mean 'replicas'"),
        ({"pools": [{"backend": "tpu"}]}, r"pools\.0\.backend.*not 'tpu'"),
        ({"pools": [pool("a", engine={"cache": 1})]}, r"engine\.cache: .*'cache_gb'"),
        ({"pools": [pool("a"), pool("a")]}, "two pools have the name 'a'"),
        ({"pools": [{"replicas": 1, "max_replicas": 2}]}, "not both"),
        ({"pools": [{"min_replicas": 3, "max_replicas": 2}]}, "above max_replicas"),
    ],
)
def test_config_mistakes(args, message):
    with pytest.raises(SetupError, match=message):
        load({"model": "m", **args})


def test_the_shipped_configs_are_valid():
    for path in [ROOT / "serve_config.yaml", *(ROOT / "graphs").glob("*.yaml")]:
        config = yaml.safe_load(path.read_text())
        assert config["http_options"]["host"] == "127.0.0.1"
        assert load(config["applications"][0]["args"]).pools


def test_configs_that_cannot_share_are_refused():
    for pools, named in [
        ([pool("a", shared_weights="announced", replicas=2)], "one replica"),
        ([pool("a", shared_weights="announced", backend="vllm")], "backend: torch"),
        ([pool(name, shared_weights="announced") for name in "ab"], "only one pool"),
        ([pool("a", shared_weights="unannounced"), pool("b")], "another pool"),
        ([pool("a", bridge_file="b.json")], "bridge_file goes with"),
    ]:
        with pytest.raises(SetupError, match=named):
            load({"model": "m", "pools": pools})


def test_config_mistakes_about_engines():
    for pools, message in [
        ([pool("a"), pool("b", backend="mlx", engine={"max_kv_size": 64})], "allow_approximate"),
        ([pool("a", backend="vllm", engine={"enable_lora": False})], "enable_lora: rollgraph sets"),
        (
            [pool("a", backend="vllm", num_gpus=1, engine={"tensor_parallel_size": 2})],
            "num_gpus: 2",
        ),
        ([pool("a", backend="auto", engine={"threads": 1})], "name it in `backend`"),
    ]:
        with pytest.raises(SetupError, match=message):
            load({"model": "m", "pools": pools})


@pytest.mark.extended
def test_parallel_sizes_reserve_gpus_and_reach_vllm(tiny):
    from deployments.backends.vllm.arguments import engine_arguments

    engine = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_loras": 2}
    config = load({"model": "m", "pools": [{"backend": "vllm", "engine": engine}]})
    [own] = config.pools
    [model] = resolve(config, ROOT, cluster_has_gpus=True)
    actor = _pool_options(model.pools[0])["ray_actor_options"]
    assert (actor["num_gpus"], actor["num_cpus"]) == (4, 4)
    spec = EngineSpec(describe(tiny.source, tiny.source, None, None), gpus=4)
    arguments = engine_arguments(spec, own.candidates()["vllm"])
    assert arguments.items() >= {**engine, "distributed_executor_backend": "mp"}.items()
    assert "enforce_eager" not in arguments


@pytest.mark.extended
def test_auto_picks_the_best_engine_for_the_node(monkeypatch):
    assert [best_for_this_node(1, "auto"), best_for_this_node(1, "float32")] == ["vllm", "torch"]
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert best_for_this_node(0, "auto") == "mlx"


def test_the_docs_table_of_capabilities_is_what_the_backends_declare():
    def cell(value):
        if isinstance(value, tuple):
            return (
                ", ".join(map(str, value))
                if isinstance(value[0], str)
                else "{} to {}".format(*value)
            )
        return (
            {True: "yes", False: "no", None: "any"}[value]
            if value in (True, False, None)
            else str(value)
        )

    text = (ROOT / "docs" / "reference" / "backends.md").read_text().partition("## Capabilities")[2]
    rows = re.findall(r"^\| `(\w+)`[^|]*\| (.+?) \| (.+?) \| (.+?) \| (.+?) \|$", text, re.M)
    declared = [vars(BACKENDS[name]().capabilities("processed", gpus=1)) for name in BACKENDS]
    assert {row[0]: list(row[1:]) for row in rows} == {
        key: [cell(capabilities[key]) for capabilities in declared] for key in declared[0]
    }
