"""The general path, for a model that cannot be batched: one sequence at a time, on its own code."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from deployments.backends.base import EngineSpec, Generation, Task
from deployments.backends.pytorch import Options
from deployments.backends.pytorch.linear import Float32Head, Projection
from deployments.backends.pytorch.model import Model
from deployments.backends.pytorch.scheduler import Chunk, Sequence
from deployments.backends.pytorch.step import Step


class GeneralModel(Model):
    """Owns one of the model's own caches for each sequence. Slots only count their size."""

    shares_prefixes = False

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        super().__init__(spec, options)
        self._caches: WeakKeyDictionary[Sequence, Any] = WeakKeyDictionary()
        self.load(None)
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        share = (getattr(config, "num_key_value_heads", None) or heads) / heads
        values = 2 * spec.model.layers * spec.model.width * share  # a key and a value in each layer
        self.slot_bytes = max(1, int(values)) * self.dtype.itemsize

    def refusal(self, task: Task) -> str | None:
        if task.image_inputs:
            return "this model runs on the general path, which takes no images"
        if isinstance(task, Generation) and task.sampling.clarifier is not None:
            return "this model runs on the general path, which cannot watch its attention"
        return super().refusal(task)

    def forward(self, step: Step) -> tuple[Tensor, None]:
        # A sequence that was preempted has no slots, and starts again.
        for sequence in [sequence for sequence in self._caches if not len(sequence.slots)]:
            del self._caches[sequence]
        pairs = zip(step.chunks, step.wanted, strict=True)
        logits = [self._advance(chunk, wanted) for chunk, wanted in pairs if wanted]
        return torch.cat(logits or [torch.empty(0)]), None

    def _advance(self, chunk: Chunk, wanted: range) -> Tensor:
        """A whole prompt, and then single tokens. Some caches are wrong for any other use."""
        cache = self._caches.get(chunk.sequence) if chunk.end - chunk.start == 1 else None
        if cache is None:
            chunk = Chunk(chunk.sequence, 0)
        logits, output = self._run(chunk, wanted, cache=cache, use_cache=True)
        self._caches[chunk.sequence] = output.cache
        return logits

    def _run(self, chunk: Chunk, wanted: range, **arguments: Any) -> tuple[Tensor, Any]:
        step = Step([chunk], [wanted], {}, self.device)
        with self.adapters.applied_to_all(chunk.sequence.task.version), self._steered(step):
            output = self._model(input_ids=step.tokens[None], logits_to_keep=step.keep, **arguments)
        self.experts.record(step)
        logits = output.logits[0]  # Some models give more rows than they were asked for.
        return logits[len(logits) - len(wanted) :].float(), output

    def _prepare(self, model: Any) -> list[Projection]:
        """Every module stays where it is, since the model's code may read its weights."""
        head = model.get_output_embeddings()
        name = next(name for name, module in model.named_modules() if module is head)
        kind = Projection if self.dtype == torch.float32 else Float32Head
        head.forward = kind({name: head}, self.adapters.runs, True, pack=False)
        return [head.forward]


class UncachedModel(GeneralModel):
    """The last resort, for a model whose own cache is wrong: every step starts from the start."""

    def _advance(self, chunk: Chunk, wanted: range) -> Tensor:
        return self._run(Chunk(chunk.sequence, 0), wanted, use_cache=False)[0]
