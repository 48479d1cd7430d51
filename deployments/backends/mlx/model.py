"""An mlx-lm model that computes what transformers would, with adapters swapped in place."""

import gc
import os
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from transformers import AutoConfig

from deployments.backends.base import EngineSpec, Task
from deployments.backends.mlx import adapters
from deployments.backends.mlx.adapters import Lora
from deployments.backends.mlx.budget import CacheSize
from deployments.backends.mlx.checkpoint import open_model
from deployments.backends.mlx.config import window_of_all_layers
from deployments.backends.mlx.corrections import correct
from deployments.backends.mlx.images import Images
from deployments.backends.mlx.routing import Recorder
from deployments.backends.mlx.sites import Site, Sites
from deployments.backends.proof import refusal
from deployments.backends.substitutes import substitutes
from weights.adapter import Adapter


class Model:
    """Owns the weights. mlx-lm's generator calls it as it would call one of its own models."""

    def __init__(self, spec: EngineSpec, max_kv_size: int | None, sites: Sites) -> None:
        self.dtype: str = spec.dtype
        if spec.dtype == "auto":
            self.dtype = "bfloat16" if mx.metal.is_available() else "float32"
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # float32 must mean float32
        self._images: Images | None = None
        self.routing: mx.array | None = None  # of the last call: [rows, positions, layers, k]
        self._info = spec.model
        self._original = spec.model.folder()
        self._config = AutoConfig.from_pretrained(self._original, trust_remote_code=False)
        windows = window_of_all_layers(self._config), max_kv_size
        self._window = min(filter(None, windows), default=None)
        self._substitutes = substitutes(self._config)
        self._sites = sites
        self._switch = adapters.Switch()
        self._recorder = Recorder(spec.model.layers)
        self.load(None)

    def load(self, folder: Path | None) -> None:
        source = folder or self._original
        try:
            self._model: Any = open_model(source, self._config)
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise refusal("mlx", self._info, f"mlx-lm cannot load it: {cause:.300}") from error
        self._cast()
        adapters.make_adaptable(self._model, self._sites, self._switch)
        self._recorder.watch(self._model)  # afterwards, since it changes the experts' paths
        correct(self._model, self._config, getattr(mx, self.dtype))
        self._called, self.cache_size = self._trace()
        self._select(self._model)
        mx.eval(self._model.state)  # only now are the files read
        if self._info.vision:
            dtype = getattr(mx, self.dtype)
            self._images = Images(self._info, self._config, self._model, source, dtype)

    def release(self) -> None:
        self._model = self._images = self.routing = None
        self.use({})
        gc.collect()
        mx.clear_cache()

    def chunk(self, task: Task, tokens: list[int], start: int, cache: list[Any]) -> mx.array:
        """The logits of one sequence's `tokens`, which are at `start` and may stand for images."""
        if not (self._images and task.image_inputs):
            return self(mx.array([tokens]), cache)[0]
        with self._images.placed(task, tokens, start) as embedded:
            return self(mx.array([tokens]), cache, input_embeddings=embedded)[0]

    def __call__(self, tokens: mx.array, cache: list[Any], **inputs: mx.array) -> mx.array:
        for token_id, read_as in self._substitutes.items():
            tokens = mx.where(tokens == token_id, read_as, tokens)
        logits: mx.array = self._model(tokens, cache=cache, **inputs)
        self.routing = self._recorder.take(len(tokens))
        return logits.astype(mx.float32)

    def convert(self, adapter: Adapter) -> Lora:
        text = self._config.get_text_config()
        lora = {
            site: adapters.convert(layer, site, text, getattr(mx, self.dtype))
            for module, layer in adapter.items()
            for site in self._sites.get(module, ())
            if self._holds(site.path)
        }
        # A pending operation could not cross to the engine's thread.
        mx.eval([list(change) for change in lora.values()])
        return lora

    def applied(self, lora: Lora) -> set[str]:
        """The modules of an adapter that `lora` has in full, and that the forward pass calls."""
        held = {site for site in self._called if site in lora or not self._holds(site.path)}
        return {module for module, sites in self._sites.items() if held.issuperset(sites)}

    def use(self, lora: Lora) -> None:
        """Operations that are built already keep the adapter that they were built with."""
        self._switch.lora = lora

    def new_cache(self) -> list[Any]:
        return self._own_cache()

    def _own_cache(self) -> list[Any]:
        """For the layers that are in this process."""
        cache: list[Any] = make_prompt_cache(self._model)
        if not (window := self._window):
            return cache
        return [
            RotatingKVCache(min(window, getattr(layer, "max_size", window)))
            if isinstance(layer, KVCache | RotatingKVCache)
            else layer
            for layer in cache
        ]

    def _trace(self) -> tuple[set[Site], CacheSize]:
        """The sites that a pass calls, and its cache's size. Being lazy, it computes nothing."""
        self._switch.called = set()
        self._model(mx.array([[0, 0]]), cache=(cache := self._own_cache()))
        self._recorder.take(1)
        return set(self._switch.called), CacheSize(cache)

    def _select(self, model: Any) -> None:
        """A shard drops the parts that are not its own."""

    def _holds(self, path: str) -> bool:
        return True

    def _cast(self) -> None:
        """Some tensors stay in float32: the head, routers with a bias, and those mlx-lm names."""
        modules = dict(self._model.named_modules())
        exact = {path for path, module in modules.items() if "e_score_correction_bias" in module}
        uses = [site for sites in self._sites.values() for site in sites]
        exact |= {site.path for site in uses if site.part == "head"}
        exact -= {site.path for site in uses if site.part == "embedding"}
        may_round = getattr(self._model, "cast_predicate", None) or (lambda path: True)

        def cast(path: str, array: mx.array) -> mx.array:
            if not mx.issubdtype(array.dtype, mx.floating):
                return array
            rounded = may_round(path) and path.rpartition(".")[0] not in exact
            return array.astype(getattr(mx, self.dtype) if rounded else mx.float32)

        self._model.update(tree_map_with_path(cast, self._model.parameters()))
