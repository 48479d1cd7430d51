"""Resolves a config into the settings of each deployment."""

import uuid
from dataclasses import dataclass, fields
from pathlib import Path

from deployments.ingress.auth import key_digests
from deployments.settings import (
    GraphSettings,
    IngressSettings,
    Limits,
    PoolSettings,
    SharingSettings,
)
from graphs.config import GraphConfig, PoolConfig
from rollgraph.protocol import wire
from weights.api import CollectiveSettings, Settings, adapter_policy

_SEQUENCES = {"mlx": 32, "tinygrad": 2}  # tinygrad runs one, and has the next at hand


@dataclass(frozen=True)
class ModelSettings:
    """Each model has a router, a weights actor and pools of its own."""

    config: GraphConfig
    graph: GraphSettings
    weights: Settings


def resolve(
    config: GraphConfig, base: Path, cluster_has_gpus: bool
) -> tuple[IngressSettings, list[ModelSettings]]:
    """Relative paths start at `base`. The default model comes first."""
    listed = config.listed()
    names = [own.model for own in listed]
    run = uuid.uuid4().hex
    models = []
    for own in (config, *listed):
        graph = _graph_settings(own, base, names, run, cluster_has_gpus)
        models.append(ModelSettings(own, graph, _weights_settings(own, graph, base)))
    has_gpus = any("GPU" in pool.resources for pool in models[0].graph.pools)
    return _ingress_settings(config, base, run, has_gpus), models


def _graph_settings(
    config: GraphConfig, base: Path, models: list[str], run: str, cluster_has_gpus: bool
) -> GraphSettings:
    template, listed = config.chat_template, config.model if config.model in models else None
    pools = [config.backend_of(pool) for pool in config.pools]
    return GraphSettings(
        pools=[
            _pool_settings(config, pool, base, wire.suffix(listed), cluster_has_gpus)
            for pool in pools
        ],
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
        run=run,
    )


def _ingress_settings(
    config: GraphConfig, base: Path, run: str, has_gpus: bool = False
) -> IngressSettings:
    return IngressSettings(
        limits=_limits(config),
        run=run,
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
        models={own.model: _ingress_settings(own, base, run) for own in config.listed()},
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
        run=settings.run,
        resume=config.resume,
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
            pool.name: pool.capabilities[pool.backend].adapter_refusal
            for pool in settings.pools
            if pool.backend != "auto"  # the router tells of those, once their replicas have chosen
        },
    )


def _pool_settings(
    config: GraphConfig, pool: PoolConfig, base: Path, suffix: str, cluster_has_gpus: bool
) -> PoolSettings:
    gpus = pool.num_gpus
    if gpus is None:
        device = str(pool.engine.get("device")).lower()
        wants_gpu = pool.backend != "mlx" and device not in ("cpu", "mps", "metal")
        gpus = pool.devices if wants_gpu and cluster_has_gpus else 0
    cpus = pool.devices if pool.num_cpus is None else pool.num_cpus
    resources = {"CPU": cpus, "GPU": gpus, **pool.resources}
    mode = config.logprobs_mode
    return PoolSettings(
        name=pool.name,
        backend=pool.backend,
        model=pool.model and _path_or_hub_id(base, pool.model),
        approximate=pool.approximate,
        engine=pool.engine,
        capabilities={name: o.capabilities(mode, gpus) for name, o in pool.candidates().items()},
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


def _path(base: Path, path: str) -> Path:
    return (base / Path(path).expanduser()).resolve()


def _path_or_hub_id(base: Path, name: str) -> str:
    path = _path(base, name)
    if path.is_file():  # a link's name may have the ending that its target lacks
        return str(_path(base, str(Path(name).parent)) / Path(name).name)
    return str(path) if path.is_dir() or name.startswith((".", "/", "~")) else name
