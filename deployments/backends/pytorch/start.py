"""Starts the engine on the fastest path that proves right for the model."""

from collections.abc import Callable, Iterator

import torch

from deployments.backends import proof
from deployments.backends.base import EngineSpec
from deployments.backends.pytorch import Options, device
from deployments.backends.pytorch.batched import BatchedModel
from deployments.backends.pytorch.engine import TorchBackend
from deployments.backends.pytorch.general import GeneralModel, UncachedModel
from deployments.backends.pytorch.model import Model
from rollgraph.process.log import get_logger
from weights.model.info import SetupError

Path = Callable[[EngineSpec, Options], Model]

logger = get_logger()


def start(spec: EngineSpec, options: Options) -> TorchBackend:
    torch.set_num_threads(options.threads or spec.cpus)
    cause = ""
    for path, manner in _paths(spec, options):
        try:
            engine = TorchBackend(path(spec, options), spec, options)
        except (OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if isinstance(error, SetupError) and not isinstance(error, proof.Unproven):
                raise
            cause = str(error) or repr(error)
        else:
            if cause:
                logger.warning("the model runs %s, which is slow, because: %s", manner, cause)
            engine.manner, engine.fallback_cause = manner, cause
            return engine
        device.return_freed_memory()
    raise proof.refusal("torch", spec.model, cause)


def _paths(spec: EngineSpec, options: Options) -> Iterator[tuple[Path, str]]:
    """The fastest first, each with words for the log."""
    if options.kernels and device.pick_device(options.device, spec.gpus).type == "cuda":
        yield _paged, "on our attention kernel"
        yield BatchedModel, "without our attention kernel"
    else:
        yield BatchedModel, "in batches"
    yield GeneralModel, "one sequence at a time"
    yield UncachedModel, "one sequence at a time, with no cache"


def _paged(spec: EngineSpec, options: Options) -> Model:
    """Only torch's builds for CUDA come with Triton."""
    from deployments.backends.pytorch.cuda.model import PagedModel

    return PagedModel(spec, options)
