"""What peft makes of an adapter's config, read off a copy of the model that has no weights."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

from rollgraph.errors import InvalidAdapter
from rollgraph.export.checkpoints import WRAPPERS
from weights.adapter import PEFT_PREFIX, LayerEntry, Place, is_grouped
from weights.names import is_in_tower, text_name

TOKENS = ".token_adapter.trainable_tokens_delta"
# In memory, these parts of a tensor's name have the name of its adapter after them.
_ADAPTER_NAME = re.compile(
    r"(\.lora_[AB])\.[^.]+(?=\.weight$)|(\.lora_embedding_[AB]|\.trainable_tokens_delta)\.[^.]+$"
)
_SAVED_COPY = re.compile(r"\.modules_to_save(\.[^.]+(?=\.))?")
_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")


@dataclass(frozen=True)
class Slot:
    """One tensor that the config calls for."""

    name: str  # in peft's file
    shape: tuple[int, ...]
    owner: str  # the first slot that is tied to it, which is usually itself


def saved_name(name: str) -> str:
    """What peft's file calls a tensor of a model in memory, without the file's prefix."""
    name = WRAPPERS.sub("", WRAPPERS.sub("", name)).removeprefix(PEFT_PREFIX)
    return _ADAPTER_NAME.sub(r"\1\2", _SAVED_COPY.sub("", name))


@lru_cache(1 << 13)  # Every publish of a run has the same names.
def slot_key(name: str) -> str:
    """The same for every spelling of a tensor's name."""
    key = text_name(saved_name(name))
    if is_in_tower(key):  # transformers 4 nested the towers in another way.
        return key.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    return key


class Plan:
    """Owns a model with an adapter put on it, and lists that adapter's tensors and layers."""

    def __init__(self, model: Any, config: LoraConfig, takes_images: bool) -> None:
        self.model = model
        self.config = config
        self._places: dict[Any, Place] = {
            model.get_input_embeddings(): "embedding",
            model.get_output_embeddings(): "head",
        }
        before = set(model.parameters())
        try:
            inject_adapter_in_model(config, model)
        except Exception as error:
            raise InvalidAdapter(f"peft refuses the config for this model: {error}") from None

        self.slots: dict[str, Slot] = {}  # by `slot_key`
        owners: dict[Any, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter not in before:
                key = slot_key(name)
                owner = owners.setdefault(parameter, key)
                self.slots[key] = Slot(
                    PEFT_PREFIX + saved_name(name), tuple(parameter.shape), owner
                )

        self.layers: dict[str, LayerEntry] = {}  # by `text_name`
        for name, module in model.named_modules():
            if takes_images or not is_in_tower(name):
                self._add(name, module)

    def _add(self, name: str, module: Any) -> None:
        # The wrappers of one module's parameters nest, each as the `base_layer` of the next.
        target = text_name(name.replace(".base_layer", ""))
        if isinstance(module, lora.ParamWrapper):
            target, entry = self._on_parameter(name, target, module)
        elif isinstance(module, lora.Linear):
            _refuse_grouped(target, module.get_base_layer())
            entry = self._lora(name, module, self._places.get(module.get_base_layer(), "linear"))
        elif isinstance(module, lora.Embedding):
            place = self._rows_place(name, module.get_base_layer())
            tensors = self._names(name, ".lora_embedding_A", ".lora_embedding_B")
            entry = LayerEntry("lora", tensors, _scale(name, module), place)
        elif isinstance(module, ModulesToSaveWrapper):
            entry = self._saved(name, module)
        elif isinstance(module, TrainableTokensWrapper):
            entry = self._tokens(name, module)
        elif isinstance(module, lora.LoraLayer):
            kind = type(module.get_base_layer()).__name__
            raise InvalidAdapter(f"{name} is a {kind}, on which LoRA cannot be served")
        else:
            return
        if self.layers.setdefault(target, entry) is not entry:
            raise InvalidAdapter(f"the config adapts {target} in two ways: choose one")

    def _on_parameter(self, name: str, target: str, wrapper: Any) -> tuple[str, LayerEntry]:
        parameter = f"{target}.{wrapper.parameter_name}"
        base = wrapper.get_base_layer()
        shape = wrapper.get_param().shape
        is_weight = wrapper.parameter_name == "weight" and len(shape) == 2
        if is_weight and not isinstance(base, torch.nn.Embedding):
            _refuse_grouped(target, base)
            usual: Place = "linear" if isinstance(base, torch.nn.Linear) else "router"
            return target, self._lora(name, wrapper, self._places.get(base, usual))
        if parameter.endswith(_EXPERTS) and len(shape) == 3:
            # peft guesses which way round the experts' matrices lie, and some families differ.
            width = self.model.config.get_text_config().hidden_size
            is_down = wrapper.parameter_name == "down_proj"
            if (wrapper.out_features if is_down else wrapper.in_features) == width:
                tensors = self._names(name, ".lora_A.weight", ".lora_B.weight")
                scale = _scale(parameter, wrapper)
                return parameter, LayerEntry("experts", tensors, scale, experts=shape[0])
        raise InvalidAdapter(
            f"LoRA on the parameter {parameter} cannot be served: target_parameters may name "
            "the matrices of routed experts, routers and linear layers",
            "target_parameters",
        )

    def _lora(self, name: str, layer: Any, place: Place) -> LayerEntry:
        tensors = self._names(name, ".lora_A.weight", ".lora_B.weight")
        return LayerEntry("lora", tensors, _scale(name, layer), place)

    def _saved(self, name: str, wrapper: Any) -> LayerEntry:
        self._rows_place(name, wrapper.original_module)
        if getattr(wrapper.original_module, "bias", None) is None:
            return LayerEntry("rows", self._names(name, ".weight"))
        if slot_key(f"{name}.bias") not in self.slots:
            raise InvalidAdapter(f"ensure_weight_tying drops the bias of {name}: turn it off")
        return LayerEntry("rows", self._names(name, ".weight", ".bias"))

    def _tokens(self, name: str, wrapper: Any) -> LayerEntry:
        self._rows_place(name, wrapper.original_module)
        token_ids = list(wrapper.token_adapter.token_indices["default"])
        count = len(wrapper.original_module.weight)
        if len(set(token_ids)) < len(token_ids) or not all(0 <= t < count for t in token_ids):
            raise InvalidAdapter(
                f"trainable_token_indices must be distinct ids from 0 to {count - 1}",
                "trainable_token_indices",
            )
        # peft saves the rows of a tied head only once, with the embedding.
        owner = self.slots[slot_key(name + TOKENS)].owner
        return LayerEntry("rows", (self.slots[owner].name,), token_ids=token_ids)

    def _rows_place(self, name: str, module: Any) -> Place:
        if module not in self._places:
            raise InvalidAdapter(
                f"{name} cannot be served in this way: modules_to_save, trainable tokens and "
                "embedding LoRA are only for the token embeddings and the head"
            )
        return self._places[module]

    def _names(self, module: str, *endings: str) -> tuple[str, ...]:
        return tuple(self.slots[slot_key(module + ending)].name for ending in endings)


def _refuse_grouped(name: str, base: Any) -> None:
    """Each group of such a layer's outputs reads its own input, so peft's LoRA cannot run."""
    if is_grouped(base):
        raise InvalidAdapter(
            f"{name} is a grouped linear layer, on which LoRA cannot be served: "
            f"leave it out, as exclude_modules=[{name.rpartition('.')[2]!r}] does",
            "target_modules",
        )


def _scale(name: str, layer: Any) -> float:
    scale = float(layer.scaling["default"])
    if not math.isfinite(scale):
        raise InvalidAdapter(f"lora_alpha gives {name} a scale of {scale}")
    if not scale:
        raise InvalidAdapter(
            f"lora_alpha (or alpha_pattern, or mlx-lm's scale) is 0 for {name}, so "
            "the adapter would do nothing there: give the value used in training",
            "lora_alpha",
        )
    return scale
