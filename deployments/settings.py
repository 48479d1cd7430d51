"""The config, resolved once for one start of the graph. Every deployment is given the result.

The settings are subclasses of the config: they have all of its keys, with the open ones decided.
"""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from deployments.backends.base import Sharing
from deployments.backends.capabilities import Capabilities
from deployments.config import GraphConfig, PoolConfig
from rollgraph.protocol import wire
from weights.api import adapter_policy
from weights.config import Settings

_SEQUENCES = {"mlx": 32, "tinygrad": 2}  # tinygrad runs one, and has the next at hand
# Ray's names of Apple's chips, such as M3-Max. NVIDIA's M40 and M60 have two digits.
_APPLE_CHIP = re.compile(r"accelerator_type:(M\d(-\w+)?|Apple-Silicon)")


class PoolSettings(PoolConfig):
    """A pool, with its size and its GPUs decided."""

    min_replicas: int
    max_replicas: int
    num_gpus: float
    max_sequences: int
    capabilities: dict[str, Capabilities]  # by backend: an `auto` pool may turn out to be any
    suffix: str  # of its model's deployments

    @property
    def deployment(self) -> str:
        return f"pool-{self.name}{self.suffix}"

    @property
    def bundle(self) -> dict[str, float]:
        """All that Ray reserves for one replica, or for each of its shards."""
        cpus = self.devices if self.num_cpus is None else self.num_cpus
        amounts = {"CPU": cpus, "GPU": self.num_gpus, **self.resources}
        return {name: amount for name, amount in amounts.items() if amount}


class GraphSettings(GraphConfig, Settings):
    """One model's settings. Each model has a router, a weights actor and pools of its own."""

    pools: Sequence[PoolSettings]
    steering_sources: dict[str, str]  # the file or hub id of each of `steering_datasets`
    listed: str | None  # its model's name, if that is one of the config's `models`
    listed_names: list[str]  # all of those

    @property
    def sharing(self) -> Sharing | None:
        return next((pool.shared_weights for pool in self.pools if pool.shared_weights), None)


def has_gpus(nodes: Iterable[Mapping[str, Any]]) -> bool:
    """Whether any of Ray's nodes has GPUs to hand out.

    Ray reports a Mac as one GPU. That one shares the machine's memory, and serves any number of
    processes, so replicas use it without reserving it.
    """
    alive = (node["Resources"] for node in nodes if node["Alive"])
    return any(own.get("GPU") and not any(map(_APPLE_CHIP.fullmatch, own)) for own in alive)


def resolve(config: GraphConfig, base: Path, cluster_has_gpus: bool) -> list[GraphSettings]:
    """The settings of each model, the default one first. Relative paths start at `base`."""
    listed = config.listed_configs()
    names = [own.model for own in listed]
    run = uuid.uuid4().hex
    return [_resolve_model(own, base, names, run, cluster_has_gpus) for own in (config, *listed)]


def _resolve_model(
    config: GraphConfig, base: Path, listed_names: list[str], run: str, cluster_has_gpus: bool
) -> GraphSettings:
    listed = config.model if config.model in listed_names else None
    pools = [_resolve_pool(config, pool, base, listed, cluster_has_gpus) for pool in config.pools]
    decided: dict[str, Any] = {
        "pools": pools,
        "state_dir": _path(base, config.state_dir),
        "weights_dir": config.weights_dir and _path(base, config.weights_dir),
        "adapter": config.adapter and _source(base, config.adapter),
        "adapter_roots": [_path(base, root) for root in config.adapter_roots],
    }
    if config.chat_template and "{" not in config.chat_template:
        decided["chat_template"] = str(_path(base, config.chat_template))
    return GraphSettings.model_construct(
        **dict(config) | decided,
        run=run,
        working_dir=base,
        listed=listed,
        listed_names=listed_names,
        source=_source(base, config.model),
        adapter_sources={adapter_policy(name): _source(base, name) for name in config.adapters},
        steering_sources={name: _source(base, name) for name in config.steering_datasets},
        own_copies=[pool.name for pool in pools if pool.model],
        unversioned=any(pool.shared_weights == "unannounced" for pool in pools),
        # The router tells of `auto` pools, once their replicas have chosen a backend.
        refusals={
            pool.name: pool.capabilities[pool.backend].adapter_refusal
            for pool in pools
            if pool.backend != "auto"
        },
    )


def _resolve_pool(
    config: GraphConfig, pool: PoolConfig, base: Path, listed: str | None, cluster_has_gpus: bool
) -> PoolSettings:
    pool = config.backend_of(pool)
    gpus = pool.num_gpus
    if gpus is None:
        device = str(pool.engine.get("device")).lower()
        wants_gpu = pool.backend != "mlx" and device not in ("cpu", "mps", "metal")
        gpus = pool.devices if wants_gpu and cluster_has_gpus else 0
    decided: dict[str, Any] = {
        "model": pool.model and _source(base, pool.model),
        "num_gpus": gpus,
        "min_replicas": pool.bounds[0],
        "max_replicas": pool.bounds[1],
        "max_sequences": pool.max_sequences or _SEQUENCES.get(pool.backend, 256 if gpus else 64),
    }
    return PoolSettings.model_construct(
        **dict(pool) | decided,
        suffix=wire.suffix(listed),
        capabilities={
            backend: options.capabilities(config.logprobs_mode, gpus)
            for backend, options in pool.candidates().items()
        },
    )


def _path(base: Path, path: str | Path) -> Path:
    return (base / Path(path).expanduser()).resolve()


def _source(base: Path, name: str) -> str:
    """An absolute path, if `name` is a path, and else the hub id that it is."""
    path = _path(base, name)
    if path.is_file():  # a link's name may have the ending that its target lacks
        return str(_path(base, Path(name).parent) / Path(name).name)
    return str(path) if path.is_dir() or name.startswith((".", "/", "~")) else name
