"""Binds the graph. serve_config.yaml names `build`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from deployments.config import GraphConfig, load
from deployments.ingress.app import Ingress
from deployments.ingress.auth import key_digests
from deployments.protocol import ReplicaApi, RouterApi
from deployments.replica.deployment import Replica
from deployments.router.deployment import Router, Unstartable
from deployments.router.fleet.pools import HOLDS_PER_REPLICA
from deployments.settings import GraphSettings, PoolSettings, has_gpus, resolve
from graphs.redeploy import rehearse, replaces_a_graph
from rollgraph.protocol import wire
from rollgraph.transport.serve import ServeRuntime
from weights import actor
from weights.api import WeightsApi
from weights.history.api import HistoryApi
from weights.model.info import SetupError

_COMMON: dict[str, Any] = {
    "max_ongoing_requests": 100_000,  # the router's own limits decide what is too much
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
    "health_check_period_s": 5,
    "graceful_shutdown_wait_loop_s": 0.2,
}
_ON_HEAD: dict[str, Any] = {
    **_COMMON,
    "ray_actor_options": {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
    "graceful_shutdown_timeout_s": 1,  # their streams never end, and callers come back
}


# mypy checks here that each deployment has the methods which the others call.
_IMPLEMENTS: tuple[type[RouterApi], type[ReplicaApi], type[WeightsApi], type[HistoryApi]] = (
    Router,
    Replica,
    actor.WeightsActor,
    actor.WeightsActor,
)


def build(args: Mapping[str, Any]) -> Application:
    """The application for `args`.

    At a first start, a wrong config gives one that tells every caller why. Over a running graph
    it raises, since Serve then leaves that graph alone.
    """
    is_redeployment = replaces_a_graph()
    try:
        config = load(args)
        application = bind(config, Path.cwd())
        if is_redeployment:
            rehearse(config, Path.cwd())
        return application
    except SetupError as error:
        if is_redeployment:  # Serve would try the build again after an error of any other class
            raise RayServeException(f"{error} (the running graph is unchanged)") from None
        router = serve.deployment(Unstartable).options(name=wire.ROUTER, **_ON_HEAD)
        models = resolve(GraphConfig(model="none"), Path.cwd(), cluster_has_gpus=False)
        return _ingress(models, [router.bind(str(error))])


def bind(config: GraphConfig, base: Path, replica: type[Replica] = Replica) -> Application:
    """Relative paths start at `base`."""
    models = resolve(config, base, has_gpus(ray.nodes()))
    return _ingress(models, [_router(model, replica) for model in models])


def _router(settings: GraphSettings, replica: type[Replica]) -> Application:
    runtime = ServeRuntime()
    suffix = wire.suffix(settings.listed)
    weights = serve.deployment(actor.WeightsActor).options(name=wire.WEIGHTS + suffix, **_ON_HEAD)
    parts = [weights.bind(runtime, settings)]
    for pool in settings.pools:
        try:
            deployment = serve.deployment(replica).options(**_pool_options(pool))
        except (ValueError, TypeError) as error:  # Ray's own checks of resources and labels
            raise SetupError(f"config: pool {pool.name!r}: {error}") from error
        parts.append(deployment.bind(runtime, settings, pool))
    router = serve.deployment(Router).options(name=wire.ROUTER + suffix, **_ON_HEAD)
    application: Application = router.bind(runtime, settings, *parts)
    return application


def _ingress(models: list[GraphSettings], routers: list[Application]) -> Application:
    ingress = serve.deployment(serve.ingress()(Ingress)).options(
        name="ingress", num_replicas=models[0].ingress_replicas, **_ON_HEAD
    )
    application: Application = ingress.bind(ServeRuntime(), models, key_digests(), *routers)
    return application


def _pool_options(pool: PoolSettings) -> dict[str, Any]:
    options = {
        **_COMMON,
        "name": pool.deployment,
        "ray_actor_options": {
            "num_cpus": pool.bundle.get("CPU", 0),
            "num_gpus": pool.num_gpus,
            "resources": pool.resources,
            "label_selector": pool.label_selector,
            "runtime_env": pool.runtime_env,
        },
    }
    if pool.shards > 1:  # all or none get their resources, on one node if it has room
        options["placement_group_bundles"] = [pool.bundle] * pool.shards
        options["placement_group_strategy"] = "PACK"
        if selector := options["ray_actor_options"].pop("label_selector"):
            options["placement_group_bundle_label_selector"] = [selector]
    if pool.min_replicas == pool.max_replicas:
        return {**options, "num_replicas": pool.min_replicas}
    autoscaling = {
        "min_replicas": pool.min_replicas,
        "max_replicas": pool.max_replicas,
        "target_ongoing_requests": HOLDS_PER_REPLICA,
        "upscale_delay_s": pool.upscale_delay_s,
        "downscale_delay_s": pool.downscale_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 3,
    }
    return {**options, "autoscaling_config": autoscaling}
