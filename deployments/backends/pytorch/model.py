"""Loads a stock transformers model and runs one step's tokens through it."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from deployments.backends.pytorch import attention
from deployments.backends.pytorch.linear import Lora, Routing, replace_linears
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.sharing import SharedParameters
from weights.adapter import Adapter, VersionKey
from weights.model_info import ModelInfo, SetupError

# Each is tested against transformers. Others may mix tokens in ways that our attention doesn't.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo2", "granite"),
    *("gemma", "gemma3_text", "phi3", "gpt2", "gpt_neox"),
)


class Model:
    def __init__(
        self, info: ModelInfo, device: torch.device, dtype: torch.dtype, shares: bool = False
    ) -> None:
        info.refuse_remote_model("torch")
        config = AutoConfig.from_pretrained(
            info.source, revision=info.revision, trust_remote_code=False
        )
        _check_supported(config)
        self._info, self._config, self._device, self._dtype = info, config, device, dtype
        self._routing = Routing()
        self.adapters: dict[VersionKey, Lora] = {}
        self._heads = heads = config.num_attention_heads
        self.layers: int = config.num_hidden_layers
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or heads
        self.head_width: int = getattr(config, "head_dim", None) or config.hidden_size // heads
        self._shares = shares
        self.shared: SharedParameters | None = None
        self.load(None)

    def load(self, folder: Path | None) -> None:
        if self.shared:
            self.shared.overwrite(self._read(folder).state_dict())
            return
        self._model = model = self._read(folder).to(self._device)
        head = model.get_output_embeddings()
        self._projections = replace_linears(model, head, self._routing, pack=not self._shares)
        if self._shares:
            self.shared = SharedParameters(model, self._projections)
            return
        for tensor in model.parameters():  # let go of the mapped checkpoint, which may change
            tensor.data = tensor.data.clone() if tensor.is_cpu else tensor.data

    def release(self) -> None:
        if not self.shared:
            self._model = None
            for projection in self._projections:
                projection.release()

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> None:
        if unknown := set(adapter).difference(*(p.widths for p in self._projections)):
            raise ValueError(f"the model has no linear layer {min(unknown)}")
        self.adapters[version] = {
            p.name: lora for p in self._projections if (lora := p.fuse(adapter))
        }

    def forward(self, chunks: list[Chunk], wanted: list[range], cache: Tensor) -> Tensor:
        """Compute `chunks`, sorted by version. Returns logits for their `wanted` positions."""
        tokens: list[int] = []
        positions: list[int] = []
        keep: list[int] = []
        self._routing.body, self._routing.head = [], []
        pairs = zip(chunks, wanted, strict=True)
        for version, run in itertools.groupby(pairs, lambda pair: pair[0].sequence.task.version):
            first_token, first_kept = len(tokens), len(keep)
            for chunk, rows in run:
                keep += (len(tokens) + position - chunk.start for position in rows)
                tokens += chunk.sequence.tokens[chunk.start : chunk.end]
                positions += range(chunk.start, chunk.end)
            if version.number:
                lora = self.adapters[version]
                self._routing.body.append((slice(first_token, len(tokens)), lora))
                self._routing.head.append((slice(first_kept, len(keep)), lora))
        at = torch.tensor(positions, device=self._device)
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=at[None],
            logits_to_keep=torch.tensor(keep or [0], device=self._device),
            use_cache=False,
            plan=attention.Plan(chunks, at, self._heads, cache),
        )
        self._routing.body, self._routing.head = [], []
        logits: Tensor = output.logits[0, : len(keep)]
        return logits

    def _read(self, folder: Path | None) -> Any:
        transformers_logging.disable_progress_bar()
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder or self._info.source,
            revision=None if folder else self._info.revision,
            trust_remote_code=False,
            config=self._config,
            dtype=self._dtype,
            use_safetensors=True,
            attn_implementation=attention.NAME,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would make them random
            raise SetupError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        return model.eval().requires_grad_(False)


def _check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise SetupError(
            f"the torch backend does not run {config.model_type!r} models; "
            f"it runs {', '.join(FAMILIES)}"
        )
    for key in ("quantization_config", "use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, key, None):
            raise SetupError(f"the torch backend does not run a model with {key}")
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if part.get("rope_type") in ("dynamic", "longrope"):
            raise SetupError(
                f"the torch backend does not run rope_type {part['rope_type']!r}, "
                "under which a token's logprob depends on the longest sequence in its batch"
            )
