"""The model that `verify` trusts: transformers' own, computing in float32 a layer at a time.

The layers' matrices stay as the checkpoint has them, mapped from its files. So the process needs
memory for only the embeddings, the head and the layer that is running.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.folders import in_folder, weights_files
from weights.model.info import ModelInfo

NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
MOST_FUSED = 3  # transformers may make one matrix of this many, such as q, k and v
UNPACKED = ("mxfp4", "fp8")  # These have no kernels for a CPU.


def load(info: ModelInfo) -> Any:
    folder = info.folder()
    options = {"trust_remote_code": info.trust_remote_code, "output_loading_info": True}
    if info.quantized:
        try:
            model, report = _load_quantized(info, folder, options)
        except (ImportError, ValueError, RuntimeError, NotImplementedError) as error:
            raise _refusal(str(error).partition("\n")[0]) from error
    else:
        with _matrices_as_stored(folder):
            model, report = info.auto_class().from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, **options
            )
    if missing := sorted(report["missing_keys"]):  # transformers has made them random.
        raise _refusal(f"it finds no {missing[0]}")
    _widen_by_layer(model)
    return model


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"verify needs `against` for this model, since transformers cannot load it on the head "
        f"node's CPU: {cause}"
    )


@contextlib.contextmanager
def _matrices_as_stored(folder: Path) -> Iterator[None]:
    """transformers loads a tensor into its parameter's type, and copies it only if that differs.

    Loading the whole model in 16 bits would round its constants, and the tensors that a
    checkpoint keeps in float32.
    """
    sizes = [(tensor.dtype, math.prod(tensor.shape)) for tensor in in_folder(folder).values()]
    totals = Counter[str]()
    for dtype, size in sizes:
        totals[dtype] += size
    [(usual, _)] = totals.most_common(1)
    largest_other = max((size for dtype, size in sizes if dtype != usual), default=0)

    def narrowed(_module: nn.Module, _name: str, parameter: Any) -> nn.Parameter | None:
        is_matrix = parameter.is_meta and parameter.dim() > 1 and parameter.dtype == torch.float32
        is_usual = math.prod(parameter.shape[-2:]) > MOST_FUSED * largest_other
        if is_matrix and is_usual and usual in NARROW:
            return nn.Parameter(parameter.to(NARROW[usual]))
        return None

    with register_module_parameter_registration_hook(narrowed):  # type: ignore[arg-type]
        yield


def _load_quantized(info: ModelInfo, folder: Path, options: dict[str, Any]) -> Any:
    """What must be unpacked takes 16 bits, which round less than the quantization did."""
    config = info.config()
    options = options | {"config": config, "dtype": torch.bfloat16}
    if settings := getattr(config, "quantization", None):  # MLX's own
        config.quantization_config = None
        del config.quantization, config.quantization_config
        state = _unpacked_from_mlx(folder, settings)
        model_class = type(info.without_weights(config))
        return model_class.from_pretrained(None, state_dict=state, **options)
    if config.quantization_config.get("quant_method") in UNPACKED:
        config.quantization_config["dequantize"] = True
    return info.auto_class().from_pretrained(
        folder, use_safetensors=True, device_map={"": "cpu"}, **options
    )


def _unpacked_from_mlx(folder: Path, settings: dict[str, Any]) -> dict[str, Tensor]:
    """A weight is a small integer, times its group's scale, plus its group's bias."""
    state = {k: v for name in weights_files(folder) for k, v in load_file(folder / name).items()}
    for module in [name.removesuffix(".scales") for name in state if name.endswith(".scales")]:
        own = settings[module] if isinstance(settings.get(module), dict) else settings
        if (mode := own.get("mode", "affine")) != "affine":
            raise ValueError(f"it has MLX's quantization mode {mode}")
        scales, biases = (state.pop(f"{module}.{part}")[..., None] for part in ("scales", "biases"))
        packed = state[f"{module}.weight"].view(torch.uint8).numpy()
        weight = torch.empty(*scales.shape[:-1], own["group_size"], dtype=torch.bfloat16)
        for start in range(0, len(weight), 1024):  # Each bit takes a byte for a moment.
            rows = slice(start, start + 1024)
            bits = np.unpackbits(packed[rows], bitorder="little").reshape(-1, own["bits"])
            levels = sum(bits[:, place] << place for place in range(own["bits"]))
            values = torch.tensor(levels).view(weight[rows].shape)
            weight[rows] = values * scales[rows].float() + biases[rows].float()
        state[f"{module}.weight"] = weight.flatten(-2)
    return state


def _widen_by_layer(model: Any) -> None:
    """What is outside the layers stays in float32: a model may read it from anywhere."""
    in_layers = set[nn.Parameter]()
    for layers in model.modules():
        for layer in layers if isinstance(layers, nn.ModuleList) else ():
            if own := set(_narrow_parameters(layer)) - in_layers:
                _widen_while_running(layer, own)
                in_layers |= own
    for parameter in set(_narrow_parameters(model)) - in_layers:
        parameter.data = parameter.data.float()


def _narrow_parameters(module: nn.Module) -> list[nn.Parameter]:
    """A quantized one has a class of its own, and its layer unpacks it."""
    plain = (parameter for parameter in module.parameters() if type(parameter) is nn.Parameter)
    return [parameter for parameter in plain if parameter.dtype in NARROW.values()]


def _widen_while_running(layer: nn.Module, parameters: set[nn.Parameter]) -> None:
    stored = {parameter: parameter.data for parameter in parameters}

    def widen(*_: Any) -> None:
        for parameter, data in stored.items():
            parameter.data = data.float()

    def restore(*_: Any) -> None:
        for parameter, data in stored.items():
            parameter.data = data

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(restore)
