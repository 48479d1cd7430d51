"""Binds the graph. serve_config.yaml names `build`."""

import uuid
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from deployments.ingress.access import key_digests
from deployments.ingress.deployment import Ingress
from deployments.replica.deployment import Replica
from deployments.router.deployment import Router, Unstartable
from deployments.router.pools import HOLDS_PER_REPLICA
from deployments.settings import (
    GraphSettings,
    IngressSettings,
    Limits,
    PoolSettings,
    SharingSettings,
)
from graphs.config import GraphConfig, PoolConfig, load
from rollgraph import _wire
from weights import actor
from weights.interface import CollectiveSettings, Settings, adapter_policy
from weights.model_info import SetupError

_SEQUENCES = {"mlx": 32, "tinygrad": 2}  # tinygrad runs one, and has the next at hand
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


def build(args: Mapping[str, Any]) -> Application:
    """The application for `args`. A wrong config gives one that tells every caller why."""
    try:
        return bind(load(args), Path.cwd())
    except SetupError as error:
        router = serve.deployment(Unstartable).options(name=_wire.ROUTER, **_ON_HEAD)
        settings = _ingress_settings(GraphConfig(model="none"), Path.cwd())
        return _ingress(settings, [router.bind(str(error))])


def bind(config: GraphConfig, base: Path, replica: type[Replica] = Replica) -> Application:
    """Relative paths start at `base`. Each model has a router, a weights actor and pools."""
    listed = config.listed()
    names = [own.model for own in listed]
    graphs = [(own, _graph_settings(own, base, names)) for own in (config, *listed)]
    has_gpus = any("GPU" in pool.resources for pool in graphs[0][1].pools)
    routers = [_router(own, settings, base, replica) for own, settings in graphs]
    return _ingress(_ingress_settings(config, base, has_gpus), routers)


def _router(
    config: GraphConfig, settings: GraphSettings, base: Path, replica: type[Replica]
) -> Application:
    suffix = _wire.suffix(settings.listed)
    weights = serve.deployment(actor.WeightsActor).options(name=_wire.WEIGHTS + suffix, **_ON_HEAD)
    parts = [weights.bind(_weights_settings(config, settings, base))]
    for pool, own in zip(config.pools, settings.pools, strict=True):
        try:
            deployment = serve.deployment(replica).options(**_pool_options(pool, own))
        except (ValueError, TypeError) as error:  # Ray's own checks of resources and labels
            raise SetupError(f"config: pool {pool.name!r}: {error}") from error
        parts.append(deployment.bind(settings, own))
    router = serve.deployment(Router).options(name=_wire.ROUTER + suffix, **_ON_HEAD)
    application: Application = router.bind(settings, *parts)
    return application


def _ingress(settings: IngressSettings, routers: list[Application]) -> Application:
    ingress = serve.deployment(serve.ingress()(Ingress)).options(name="ingress", **_ON_HEAD)
    application: Application = ingress.bind(settings, *routers)
    return application


def _graph_settings(config: GraphConfig, base: Path, models: list[str]) -> GraphSettings:
    template, listed = config.chat_template, config.model if config.model in models else None
    pools = [config.backend_of(pool) for pool in config.pools]
    return GraphSettings(
        pools=[_pool_settings(config, pool, base, _wire.suffix(listed)) for pool in pools],
        limits=_limits(config),
        logprobs_mode=config.logprobs_mode,
        chat_template=template if not template or "{" in template else str(_path(base, template)),
        chat_template_kwargs=config.chat_template_kwargs,
        trust_remote_code=config.trust_remote_code,
        allow_approximate=config.allow_approximate,
        move_stragglers=config.move_stragglers,
        queue_timeout_s=config.queue_timeout_s,
        hang_timeout_s=config.hang_timeout_s,
        images=config.images,
        adapters=config.adapters,
        steering_datasets={name: _path_or_hub_id(base, name) for name in config.steering_datasets},
        listed=listed,
        models=models,
    )


def _ingress_settings(config: GraphConfig, base: Path, has_gpus: bool = False) -> IngressSettings:
    return IngressSettings(
        limits=_limits(config),
        run=uuid.uuid4().hex,
        base=base,
        adapter_roots=[_path(base, root) for root in config.adapter_roots],
        allowed_hosts=config.allowed_hosts,
        key_digests=key_digests(),
        dtype=config.dtype,
        has_gpus=has_gpus,
        sharing=next((p.shared_weights for p in config.pools if p.shared_weights), None),
        logprobs_mode=config.logprobs_mode,
        return_sampling_mask=config.return_sampling_mask,
        tool_format=config.tool_format,
        reasoning_content=config.reasoning_content,
        chat_template_kwargs=config.chat_template_kwargs,
        models={own.model: _ingress_settings(own, base) for own in config.listed()},
    )


def _limits(config: GraphConfig) -> Limits:
    return Limits(**{field.name: getattr(config, field.name) for field in fields(Limits)})


def _weights_settings(config: GraphConfig, settings: GraphSettings, base: Path) -> Settings:
    return Settings(
        model=config.model,
        source=_path_or_hub_id(base, config.model),
        revision=config.revision,
        max_model_len=config.max_model_len,
        state_dir=_path(base, config.state_dir),
        keep_versions=config.keep_versions,
        max_adapter_bytes=int(config.max_adapter_mb * 2**20),
        first_adapter=config.adapter and _path_or_hub_id(base, config.adapter),
        adapters={adapter_policy(name): _path_or_hub_id(base, name) for name in config.adapters},
        image_options=config.images.processor_options,
        trust_remote_code=config.trust_remote_code,
        weights_dir=_path(base, config.weights_dir) if config.weights_dir else None,
        base=base,
        own_copies=[pool.name for pool in settings.pools if pool.model],
        unversioned=settings.sharing == "unannounced",
        collective=CollectiveSettings(**config.collective.model_dump()),
        refusals={
            pool.name: pool.abilities[pool.backend].adapter_refusal
            for pool in settings.pools
            if pool.backend != "auto"  # the router tells of those, once their replicas have chosen
        },
    )


def _pool_settings(config: GraphConfig, pool: PoolConfig, base: Path, suffix: str) -> PoolSettings:
    gpus = pool.num_gpus
    if gpus is None:
        device = str(pool.engine.get("device")).lower()
        wants_gpu = pool.backend != "mlx" and device not in ("cpu", "mps", "metal")
        gpus = pool.devices if wants_gpu and "GPU" in ray.cluster_resources() else 0
    cpus = pool.devices if pool.num_cpus is None else pool.num_cpus
    resources = {"CPU": cpus, "GPU": gpus, **pool.resources}
    mode = config.logprobs_mode
    return PoolSettings(
        name=pool.name,
        backend=pool.backend,
        model=pool.model and _path_or_hub_id(base, pool.model),
        approximate=pool.approximate,
        engine=pool.engine,
        abilities={name: o.abilities(mode, gpus) for name, o in pool.candidates().items()},
        max_sequences=pool.max_sequences or _SEQUENCES.get(pool.backend, 256 if gpus else 64),
        min_replicas=pool.bounds[0],
        max_replicas=pool.bounds[1],
        resources={name: amount for name, amount in resources.items() if amount},
        label_selector=pool.label_selector,
        cpus=None if pool.num_cpus is None else max(1, int(pool.num_cpus)),
        dtype=config.dtype,
        shards=pool.shards,
        suffix=suffix,
        sharing=SharingSettings(pool.shared_weights, pool.bridge_file, base, uuid.uuid4().hex)
        if pool.shared_weights
        else None,
    )


def _pool_options(pool: PoolConfig, settings: PoolSettings) -> dict[str, Any]:
    options = {
        **_COMMON,
        "name": settings.deployment,
        "ray_actor_options": {
            "num_cpus": settings.resources.get("CPU", 0),
            "num_gpus": settings.resources.get("GPU", 0),
            "resources": pool.resources,
            "label_selector": pool.label_selector,
            "runtime_env": pool.runtime_env,
        },
    }
    if pool.shards > 1:  # all or none get their resources, on one node if it has room
        options["placement_group_bundles"] = [settings.resources] * pool.shards
        options["placement_group_strategy"] = "PACK"
        if selector := options["ray_actor_options"].pop("label_selector"):
            options["placement_group_bundle_label_selector"] = [selector]
    if settings.min_replicas == settings.max_replicas:
        return {**options, "num_replicas": settings.min_replicas}
    autoscaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": HOLDS_PER_REPLICA,
        "upscale_delay_s": pool.upscale_delay_s,
        "downscale_delay_s": pool.downscale_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 3,
    }
    return {**options, "autoscaling_config": autoscaling}


def _path(base: Path, path: str) -> Path:
    return (base / Path(path).expanduser()).resolve()


def _path_or_hub_id(base: Path, name: str) -> str:
    path = _path(base, name)
    if path.is_file():  # a link's name may have the ending that its target lacks
        return str(_path(base, str(Path(name).parent)) / Path(name).name)
    return str(path) if path.is_dir() or name.startswith((".", "/", "~")) else name
