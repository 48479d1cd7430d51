"""Judges what replicas have sampled by a model that is trusted: the trainer's, or a reference."""

import contextlib
import hashlib
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter, InvalidRequest
from rollgraph.export import adapters
from rollgraph.export.values import check_whole, is_mlx_module
from rollgraph.private_api import stop_repacking
from rollgraph.protocol.tensors import Array, unpack
from rollgraph.protocol.wire import Evidence, ReplicaEvidence, Sampled
from rollgraph.types import Verdict, Verification

FLOAT32_GAP = 1e-3
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # the step from 1 to the next number
MARGIN = 2.5  # times the mean gap that rounding alone is expected to give
MAX_APPROXIMATION = 1.0  # the mean gap that quantization may give
MLX_ROUNDING = 0.04  # a mean gap in 16 bits, since an MLX model has no hooks to measure it with
SKETCH_VALUES = 64  # of each matrix


def judge(model: Any, evidence: Evidence) -> list[Verification]:
    """`model` runs where it is, and is left as it was."""
    kind = _MlxReference if is_mlx_module(model) else _TorchReference
    reference = kind(model)
    stale = evidence.sketches and reference.has_adapter and _differs(model, evidence.sketches)
    with reference.evaluating():
        return [_verification(reference, replica, bool(stale)) for replica in evidence.replicas]


def sketches(matrices: Iterable[Array]) -> list[str]:
    """Digests of a few values from each of an adapter's matrices, whatever their names.

    The first is of the values as they are, and the others of them rounded to each 16-bit type.
    """

    def as_bfloat16(values: Array) -> Array:
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF_0000).view(np.float32)

    def as_float16(values: Array) -> Array:
        return values.astype(np.float16).astype(np.float32)

    picked = [m.reshape(-1)[:: max(1, m.size // SKETCH_VALUES)].copy() for m in matrices]
    forms = picked, map(as_bfloat16, picked), map(as_float16, picked)
    # A tied matrix counts once, as a file has it twice and a model only once.
    return [hashlib.sha256(b"".join(sorted({*map(bytes, form)}))).hexdigest() for form in forms]


def _differs(model: Any, stored: list[str]) -> bool:
    """Either adapter may be the other one rounded to 16 bits."""
    tensors = unpack(adapters.export(model)[1])[0]
    own = sketches(tensors.values())
    return own[0] not in stored and stored[0] not in own


def _verification(reference: "_Reference", replica: ReplicaEvidence, stale: bool) -> Verification:
    report = replica.report
    if report.verdict == "error":
        return report
    gaps = _gaps(replica.version, reference.logprobs)
    verdict = _verdict(reference, replica, gaps)
    if verdict == "ok":  # the weights themselves show what is too small for logprobs to show
        verdict = "wrong_weights" if stale else report.verdict
    return replace(report, mean_gap=statistics.mean(gaps), max_gap=max(gaps), verdict=verdict)


def _verdict(reference: "_Reference", replica: ReplicaEvidence, gaps: list[float]) -> Verdict:
    without_adapter = partial(reference.logprobs, adapted=False)
    base_gaps = _gaps(replica.base, without_adapter)
    unadapted_gaps = _gaps(replica.version, without_adapter)

    # The allowance comes from the reference. A replica that set its own would always be within it.
    allowance = MARGIN * reference.rounding(replica.report.dtype, replica.version)
    if replica.report.approximate or reference.quantized:
        # Nothing predicts quantization. An adapter is at least held to what its base achieves.
        measured = statistics.mean(base_gaps) if replica.base != replica.version else np.inf
        allowance = max(allowance, min(MARGIN * measured, MAX_APPROXIMATION))

    def close(values: list[float]) -> bool:
        return statistics.mean(values) < allowance if allowance else max(values) < FLOAT32_GAP

    # Rounding may hide a small adapter, but it does not favour the base model by half.
    nearer_base = 2 * statistics.mean(unadapted_gaps) < statistics.mean(gaps)
    if close(unadapted_gaps) and max(gaps) >= FLOAT32_GAP and (nearer_base or not close(gaps)):
        return "adapter_missing"
    if not close(gaps):
        return "wrong_weights" if close(base_gaps) else "wrong_base"
    has_effect = max(abs(a - b) for a, b in zip(gaps, unadapted_gaps, strict=True)) > FLOAT32_GAP
    if has_effect and replica.base == replica.version:  # to the last bit, as if it had no adapter
        return "rounded_away" if replica.has_adapter else "adapter_missing"
    return "ok"


def _gaps(samples: list[Sampled], logprobs: Callable[[Sampled], list[float]]) -> list[float]:
    pairs = [pair for one in samples for pair in zip(one.logprobs, logprobs(one), strict=True)]
    return [float(np.nan_to_num(abs(got - right), nan=np.inf)) for got, right in pairs]


class _TorchReference:
    def __init__(self, model: Any) -> None:
        if not hasattr(model, "named_parameters"):
            given = type(model).__name__
            raise InvalidRequest(f"against must be a torch or MLX model, not a {given}", "against")
        while hasattr(model, "module"):  # the forward pass of DDP would wait for the other ranks
            model = model.module
        try:
            for name, parameter in model.named_parameters():
                check_whole(name, parameter)
        except InvalidAdapter:
            raise InvalidRequest(
                "against: the model is sharded or has no values", "against"
            ) from None
        self.has_adapter = any(hasattr(module, "adapter_layer_names") for module in model.modules())
        self.quantized = bool(getattr(model, "is_quantized", False))
        self._model = model
        self._epsilon = 0.0  # of the coarsest type that the model has been seen to compute in
        self._noise = 0.0
        self._forward = cache(self._run)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        modes = {module: module.training for module in self._model.modules()}
        self._device = self._model.get_input_embeddings().weight.device
        self._generator = torch.Generator().manual_seed(0)  # the trainer's own is left alone
        if self._device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self._epsilon = EPSILON["float16"]  # TF32 has as many digits
        with contextlib.ExitStack() as stack, torch.no_grad():
            for module, training in modes.items():
                stack.callback(setattr, module, "training", training)
                if next(module.parameters(recurse=False), None) is not None:
                    stack.enter_context(module.register_forward_hook(self._after_layer))
            stack.callback(stop_repacking(self._model))
            self._model.eval()
            yield

    def logprobs(self, sample: Sampled, adapted: bool = True) -> list[float]:
        adapted = adapted or not self.has_adapter
        return self._forward(tuple(sample.prompt), tuple(sample.token_ids), adapted, 0.0)

    def rounding(self, dtype: str, samples: list[Sampled]) -> float:
        """How far logprobs move on average when each layer's output has the errors of `dtype`."""
        if not (noise := max(self._epsilon, EPSILON.get(dtype, 0))):
            return 0.0
        exact = [replace(sample, logprobs=self.logprobs(sample)) for sample in samples]

        def noisy(sample: Sampled) -> list[float]:
            return self._forward(tuple(sample.prompt), tuple(sample.token_ids), True, noise)

        return statistics.mean(_gaps(exact, noisy))

    def _run(
        self, prompt: tuple[int, ...], output: tuple[int, ...], adapted: bool, noise: float
    ) -> list[float]:
        self._noise = noise
        ids = sys.modules["torch"].tensor([prompt + output], device=self._device)
        with contextlib.nullcontext() if adapted else self._without_adapter():
            logits = self._model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
        return list(logits.float().log_softmax(-1)[range(len(output)), list(output)].tolist())

    @contextlib.contextmanager
    def _without_adapter(self) -> Iterator[None]:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import ModulesToSaveWrapper

        # peft's switch also resets which parameters are trained.
        trained = {parameter: parameter.requires_grad for parameter in self._model.parameters()}
        layers: list[Any] = [
            module
            for module in self._model.modules()
            if isinstance(module, ModulesToSaveWrapper)
            or (isinstance(module, BaseTunerLayer) and not module.merged)
        ]
        layers = [layer for layer in layers if not layer.disable_adapters]
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in layers:
                layer.enable_adapters(True)
            for parameter, requires_grad in trained.items():
                parameter.requires_grad = requires_grad

    def _after_layer(self, _module: Any, _inputs: Any, output: Any) -> Any:
        torch = sys.modules["torch"]
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return output
        # Under autocast, the parameters do not tell which type the model computes in.
        self._epsilon = max(self._epsilon, EPSILON.get(str(output.dtype).removeprefix("torch."), 0))
        if not self._noise:
            return output
        errors = (torch.rand(output.shape, generator=self._generator) - 0.5) * 2 * self._noise
        return (output.float() * (1 + errors.to(output.device))).to(output.dtype)


class _MlxReference:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = model.modules()
        self._layers = [module for module in self._modules if "lora_a" in module]
        self.has_adapter = bool(self._layers)
        self.quantized = any("scales" in module for module in self._modules)
        self._in_16_bits = False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._model.train, self._model.training)
            self._model.eval()
            yield

    def logprobs(self, sample: Sampled, adapted: bool = True) -> list[float]:
        mx = sys.modules["mlx.core"]
        with contextlib.ExitStack() as stack:
            for layer in () if adapted else self._layers:
                stack.callback(setattr, layer, "scale", layer.scale)
                layer.scale = 0.0
            logits = self._model(mx.array([sample.prompt + sample.token_ids]))
        self._in_16_bits = logits.dtype != mx.float32
        rows = logits[0, len(sample.prompt) - 1 : -1].astype(mx.float32)
        chosen = rows[mx.arange(len(rows)), mx.array(sample.token_ids)]
        return list((chosen - mx.logsumexp(rows, -1)).tolist())

    def rounding(self, dtype: str, samples: list[Sampled]) -> float:
        return MLX_ROUNDING if self._in_16_bits or dtype in EPSILON else 0.0


_Reference = _TorchReference | _MlxReference
