"""Keeps a wrong config from replacing a graph that is running."""

from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path

from ray import serve
from ray.serve.schema import ApplicationStatus

from deployments.config import GraphConfig, PoolConfig
from deployments.router.admission.admission import Admission
from deployments.settings import GraphSettings, resolve
from rollgraph.protocol import wire
from rollgraph.protocol.options import UnknownKey
from weights.model.info import SetupError


def replaces_a_graph() -> bool:
    """Serve does not tell a builder its application's name, but marks that one as deploying."""
    applications = serve.status().applications
    deploying = [n for n, app in applications.items() if app.status == ApplicationStatus.DEPLOYING]
    return any(map(_is_graph, deploying or applications))


def rehearse(config: GraphConfig, base: Path) -> None:
    """Raise the mistakes that the deployments would find as they start, as far as this node can."""
    for model in resolve(config, base, cluster_has_gpus=False):
        _read_files(model)
        for pool in model.pools:
            _check_engine_options(pool)


def _is_graph(application: str) -> bool:
    try:  # the status lists no deployments while an application is being built
        serve.get_deployment_handle(wire.WEIGHTS, application)
    except KeyError:
        return False
    return True


def _read_files(own: GraphSettings) -> None:
    from weights.model.describe import describe  # slow, and a first start does not need it

    info = describe(own.model, own.source, own.revision, own.max_model_len, own.trust_remote_code)
    Admission(replace(info, image_options=own.images.processor_options), own, {})


def _check_engine_options(pool: PoolConfig) -> None:
    """The config checks those of the other backends. A `runtime_env` may bring another vLLM."""
    if pool.backend != "vllm" or pool.runtime_env or not find_spec("vllm"):
        return
    from vllm import AsyncEngineArgs

    known = [field.name for field in fields(AsyncEngineArgs)]
    if unknown := pool.engine.keys() - set(known):
        name = min(unknown)
        raise SetupError(f"config: pool {pool.name!r}: engine.{name}: {UnknownKey(name, known)}")
