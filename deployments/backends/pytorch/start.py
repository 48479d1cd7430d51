"""Starts the engine on the fastest path that proves right for the model."""

import torch

from deployments.backends import proof
from deployments.backends.base import EngineSpec
from deployments.backends.pytorch import Options, device
from deployments.backends.pytorch.batched import BatchedModel
from deployments.backends.pytorch.engine import TorchBackend
from deployments.backends.pytorch.general import GeneralModel, UncachedModel
from rollgraph.process.log import get_logger
from weights.model.info import SetupError

PATHS = {
    BatchedModel: "in batches",
    GeneralModel: "one sequence at a time",
    UncachedModel: "one sequence at a time, with no cache",
}

logger = get_logger()


def start(spec: EngineSpec, options: Options) -> TorchBackend:
    torch.set_num_threads(options.threads or spec.cpus)
    cause = ""
    for path, manner in PATHS.items():
        try:
            engine = TorchBackend(path(spec, options), spec, options)  # type: ignore[abstract]
        except (OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if isinstance(error, SetupError) and not isinstance(error, proof.Unproven):
                raise
            cause = str(error) or repr(error)
        else:
            if cause:
                logger.warning("the model runs %s, which is slow, because: %s", manner, cause)
            return engine
        device.return_freed_memory()
    raise proof.refusal("torch", spec.model, cause)
