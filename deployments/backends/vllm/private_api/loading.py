"""In vLLM's workers: loads adapters and full weights, and finds out what has really arrived."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform


class Loading:
    """A part of `worker.Extension`, so `self` is vLLM's worker."""

    model_runner: Any
    add_lora: Callable[[LoRARequest], bool]
    reload_weights: Callable[[Iterator[tuple[str, Tensor]]], None]

    def add_and_read_lora(self, request: dict[str, Any], names: dict[str, str]) -> list[str]:
        """Load an adapter, and say which modules have reached a layer's slot.

        `names` has the name of a tensor for each module. No step can take the slot meanwhile.
        """
        from vllm.lora.utils import parse_fine_tuned_lora_name

        manager = self.model_runner.lora_manager._adapter_manager
        # Some families do not list the embedding, though vLLM has given it a LoRA layer.
        adapted = {name.rpartition(".")[2] for name in manager.modules}
        manager.supported_lora_modules = sorted(adapted.union(manager.supported_lora_modules))
        self.add_lora(LoRARequest(**request))
        held = _held_by_layers(manager, request["lora_int_id"])
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        renamer = mapper and mapper.get_rename_mapper()
        return [
            module
            for module, name in names.items()
            if parse_fine_tuned_lora_name(name, renamer)[0].removesuffix(".base_layer") in held
        ]

    def reload_from(self, sources: dict[str, tuple[str, str]]) -> list[str]:
        """Load full weights, and say which tensors arrived. vLLM passes over others silently."""
        model = self.model_runner.model
        family = self.model_runner.model_config.hf_config.model_type
        copies = _Copies()

        def tensors() -> Iterator[tuple[str, Tensor]]:
            paths = {file for file, _ in sources.values()}
            files: dict[str, Any] = {path: safe_open(path, "pt") for path in paths}
            for name in sorted(sources):  # vLLM holds a layer's tensors until it has them all.
                file, stored = sources[name]
                tensor = files[file].get_tensor(stored)
                copies.watch(name, tensor)
                yield from _as_reloaded(name, tensor, family)

        if current_platform.is_cpu():
            _forget_experts_kernels(model)
        with _without_lora(model), copies:
            self.reload_weights(tensors())
        return sorted(copies.written | copies.origins(model.parameters()))


class _Copies(TorchDispatchMode):
    """Follows the values of watched tensors, and notes those that are written into another.

    During a reload vLLM's parameters are on the meta device at first, where a write is lost.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[str] = set()
        self._origins: dict[StorageWeakRef, set[str]] = {}

    def watch(self, name: str, tensor: Tensor) -> None:
        self._origins[_storage(tensor)] = {name}

    def origins(self, tensors: Iterable[Tensor]) -> set[str]:
        return set().union(*(self._origins.get(_storage(tensor), ()) for tensor in tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for output in tree_leaves(result):
            if not isinstance(output, Tensor):  # A single value has been taken out as a number.
                self.written |= self.origins(inputs)
            elif not output.is_meta:
                others = [tensor for tensor in inputs if _storage(tensor) != _storage(output)]
                if len(others) < len(inputs):  # It is a view, or it was changed in place.
                    self.written |= self.origins(others)
                elif names := self.origins(inputs):
                    self._origins[_storage(output)] = names
        return result


def _as_reloaded(name: str, tensor: Tensor, family: str) -> Iterator[tuple[str, Tensor]]:
    """A reload loses the experts of gpt-oss, unless they come one by one."""
    experts, _, matrix = name.rpartition(".")
    if family == "gpt_oss" and experts.endswith(".experts"):
        yield from ((f"{experts}.{index}.{matrix}", one) for index, one in enumerate(tensor))
    else:
        yield name, tensor


@contextlib.contextmanager
def _without_lora(model: Any) -> Iterator[None]:
    """The layers have the names that they had at the start. Some families' loaders need those."""
    from vllm.lora.layers import BaseLayerWithLoRA

    wrapped = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if isinstance(child, BaseLayerWithLoRA)
    ]
    for parent, name, child in wrapped:
        setattr(parent, name, child.base_layer)
    try:
        yield
    finally:
        for parent, name, child in wrapped:
            setattr(parent, name, child)


def _forget_experts_kernels(model: Any) -> None:
    """The CPU's kernel needs its experts packed, and vLLM packs them only when it makes one."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), UnquantizedFusedMoEMethod):
            method.moe_kernel = None


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _held_by_layers(manager: Any, number: int) -> set[str]:
    """The modules of an adapter that its slot holds, under each name that vLLM takes for them."""
    adapter = manager.get_adapter(number)
    slot = manager.lora_index_to_id.index(number)
    held = set()
    for name, layer in manager.modules.items():
        if not (weights := manager._get_lora_layer_weights(adapter, name)):
            continue
        if getattr(layer, "is_mla_kv_b_proj", False):
            continue  # A prefill goes round this layer's LoRA, and only decoding applies it.
        members = [name]
        if hasattr(layer, "adapter_enabled"):  # These are routed experts.
            arrived = layer.adapter_enabled[slot]
        else:
            given = _listed(weights.lora_a)
            stacks = _listed(layer.lora_a_stacked)
            is_blank = not any(a.any() for a in given if a is not None)
            arrived = is_blank or any(stack[slot].any() for stack in stacks)
            if weights.is_packed:
                parts = zip(manager.packed_modules[name], given, strict=True)
                members = [member for member, a in parts if a is not None]
        if arrived:
            for member in members:
                held |= {member, *manager._get_text_lora_names(member)}
    return held


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value)
