"""What we use of vLLM beyond its public API: its stats, its outputs and its workers' state.

vLLM reports the logprobs of one mode. A trainer's ratio also needs the sampled token's logprob
under temperature alone, so we patch each worker's model runner. That number travels in the table
of top logprobs, under the token id `TEMPERED`, in front of the likeliest token. So a request asks
for one entry more than it needs.
A step in which no request asks for an entry costs nothing more.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.logger import DEFAULT_LOGGING_CONFIG as DEFAULT_LOGGING_CONFIG
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreEventType
from vllm.v1.metrics.loggers import StatLoggerBase

from deployments.backends.base import Prefill, Result
from deployments.backends.substitutes import substitutes

TEMPERED = -1
WANTS_MASK = "rollgraph_mask"  # a key of a request's `extra_args`
GREEDY = 1e-5  # vLLM applies no temperature below this one.
# The arguments that go with `Extension.record_routing`.
LENT_ROUTING: dict[str, Any] = {
    "enable_return_routed_experts": False,
    "scheduler_cls": f"{__name__}.routing_scheduler",
}

logger = logging.getLogger(__name__)

Routes = NDArray[np.unsignedinteger]
Inputs = Callable[[], tuple[Tensor, Tensor | None]]
"""Gives the hidden states that a step sampled from, and their temperatures."""


def logger_into(stats: dict[str, int]) -> type[StatLoggerBase]:
    """Gathers what the scheduler says of its cache."""

    class Logger(StatLoggerBase):
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._cache = vllm_config.cache_config

        def log_engine_initialized(self) -> None:
            blocks = (self._cache.num_gpu_blocks or 0) * self._cache.block_size
            stats["cache_tokens"] = getattr(self._cache, "kv_cache_size_tokens", None) or blocks

        def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
            # It may be None, and vLLM does not promise its fields. An error here is fatal.
            if (usage := getattr(scheduler_stats, "kv_cache_usage", None)) is not None:
                stats["cache_tokens_used"] = round(usage * stats["cache_tokens"])
            stats["preemptions"] += getattr(scheduler_stats, "num_preempted_reqs", 0)

    stats |= {"cache_tokens": 0, "cache_tokens_used": 0, "preemptions": 0}
    return Logger


class Table(NamedTuple):
    """vLLM's logprobs, with a row for each token. That token has the first column."""

    token_ids: NDArray[np.integer]
    logprobs: NDArray[np.floating]
    ranks: NDArray[np.integer]  # of the first column
    chosen: list[float]  # the first column of `logprobs`, which is all that most requests read

    @classmethod
    def of(cls, columns: Any) -> Self:
        token_ids, logprobs, ranks = map(np.asarray, columns[:3])
        return cls(token_ids, logprobs, ranks, logprobs[:, 0].tolist())


class Reader(Protocol):
    """Makes results of what the engine core says of one request."""

    routes: list[Routes]  # `tap_outputs` adds those that come, and the reader takes them
    masks: list[list[int]]  # those of the tokens that are being read

    def begin(self, prefill: Prefill) -> None:
        """The prompt has been computed."""

    def read_prompt(self, table: Table) -> list[Result]:
        """Row `i` is for the prompt's token `i + 1`."""

    def read(self, token_ids: list[int], table: Table, row: int) -> list[Result]:
        """The sampled tokens of one step, which have the rows from `row` on."""


def tap_outputs(
    llm: Any,
    readers: Mapping[str, Reader],
    deliver: Callable[[list[Result]], None],
    vllm_counts_tokens: bool,
) -> None:
    """Give the engine core's messages straight to `readers`, which are keyed by request id.

    vLLM's own processing makes several objects and wakes a task for each token, which costs far
    more than all else that a replica does. It needs only a request's first and last outputs to
    start, abort and end it, unless it is to count tokens for its own log or traces.
    """
    states = llm.output_processor.request_states
    receive = llm.engine_core.get_output_async

    async def receive_and_read() -> Any:
        message = await receive()
        packed, message.packed_logprobs = message.packed_logprobs, None
        table = packed and Table.of(packed)
        results: list[Result] = []
        passed_on = []
        for index, output in enumerate(message.outputs):
            if (state := states.get(output.request_id)) is None:  # It has been aborted.
                continue
            if vllm_counts_tokens or state.is_prefilling or output.finish_reason is not None:
                passed_on.append(output)
            reader = readers.get(state.external_req_id)
            if reader is None or not output.new_token_ids:
                continue
            if state.is_prefilling:
                reader.begin(_prefill(output))
            if output.routed_experts is not None:
                reader.routes.append(output.routed_experts)
                output.routed_experts = None
            if output.new_sampling_mask is not None:
                reader.masks = output.new_sampling_mask.to_nested_list()
                output.new_sampling_mask = None
            if output.new_prompt_logprobs_tensors is not None:
                results += reader.read_prompt(Table.of(output.new_prompt_logprobs_tensors))
                output.new_prompt_logprobs_tensors = None
            elif table:
                row = packed.cu_num_generated_tokens[index]
                results += reader.read(output.new_token_ids, table, row)
        if results:
            deliver(results)
        message.outputs = passed_on
        return message

    llm.engine_core.get_output_async = receive_and_read


def _prefill(output: Any) -> Prefill:
    """The engine core runs on this node, so its monotonic clock is ours."""
    scheduled = EngineCoreEventType.SCHEDULED
    times = (event.timestamp for event in output.events or () if event.type == scheduled)
    return Prefill(output.prefill_stats.num_cached_tokens, next(times, None))


def admit_requests_without_masks(llm: Any) -> None:
    """With masks on, this process would refuse every request that is greedy or has no top_k.

    The scheduler and the workers have their own copies of this config.
    """
    llm.input_processor.model_config.return_sampling_mask = False


def lacks_routing() -> bool:
    """Whether vLLM will use its runner for CPUs without Triton, which records no routed experts."""
    return bool(current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner())


def routing_scheduler(vllm_config: Any, **others: Any) -> Any:
    """vLLM's scheduler, with routed experts. vLLM checks the config both before and after this."""
    from vllm.v1.core.sched.scheduler import Scheduler

    vllm_config.aux_output_config.enable_return_routed_experts = True
    scheduler = Scheduler(vllm_config, **others)
    vllm_config.aux_output_config.enable_return_routed_experts = False
    return scheduler


class Extension:
    """vLLM mixes this class into its worker, as `worker_extension_cls`."""

    model_runner: Any
    add_lora: Callable[[LoRARequest], bool]
    reload_weights: Callable[[Iterator[tuple[str, Tensor]]], None]

    def report_tempered_logprobs(self) -> None:
        runner = self.model_runner
        if runner.vllm_config.speculative_config:
            logger.warning("With speculative_config, vLLM cannot report what log_ratio needs.")
        else:
            _extend_runner(runner)

    def follow_transformers(self) -> None:
        """Undo the ways in which vLLM's Gemma 4 differs from a forward pass of transformers."""
        runner = self.model_runner
        # It would ban the checkpoint's `suppress_tokens`, even under a neutral generation config.
        if hasattr(runner.model, "_suppress_token_ids"):
            runner.model._suppress_token_ids = None
        if not (read_as := substitutes(runner.model_config.hf_config)):
            return
        prepare_inputs = runner.prepare_inputs

        def prepare_and_substitute(*args: Any, **kwargs: Any) -> Any:
            batch = prepare_inputs(*args, **kwargs)
            # In place, since CUDA graphs read this buffer. Penalties and scores read another copy.
            for token_id, other in read_as.items():
                batch.input_ids.masked_fill_(batch.input_ids == token_id, other)
            return batch

        runner.prepare_inputs = prepare_and_substitute

    def mask_on_request(self) -> None:
        """Make sampling masks only for requests with `WANTS_MASK`. vLLM makes them for all.

        A request with no top_k would get the whole vocabulary, for each of its tokens.
        """
        runner = self.model_runner
        if (sampler := getattr(runner, "sampler", None)) is None:  # an early stage of a pipeline
            return
        wanted = np.zeros(runner.vllm_config.scheduler_config.max_num_seqs, bool)
        add_request, sample = sampler.add_request, runner.sample

        def note_and_add(index: int, params: Any) -> None:
            wanted[index] = WANTS_MASK in (params.extra_args or {})
            add_request(index, params)

        def sample_with_masks(hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
            rows = wanted[batch.idx_mapping_np]
            sampler.return_sampling_mask = bool(rows.any())
            result = sample(hidden, batch, *args, **kwargs)
            if rows.any() and not rows.all():
                counts = result[0].sampling_mask_tensors.counts
                counts *= torch.from_numpy(rows).to(counts.device)
            return result

        sampler.add_request, runner.sample = note_and_add, sample_with_masks

    def skip_compilation(self) -> None:
        """On the CPU, the sampler's few small functions would take a minute or two to compile."""
        torch.compiler.set_stance("force_eager")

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

    def record_routing(self) -> None:
        """Make the calls to vLLM's recorder of routed experts that its GPU runner makes."""
        from vllm.distributed.aux_output_connector.worker import get_aux_output_connector

        runner = self.model_runner
        recorder = get_aux_output_connector(runner.model, runner.vllm_config)
        recorder.initialize_output_storage(runner.kv_cache_config)
        execute_model, sample_tokens = runner.execute_model, runner.sample_tokens

        def begin_and_execute(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            recorder.begin_step(scheduled.aux_output_connector_metadata)
            return execute_model(scheduled, *args, **kwargs)

        def sample_and_record(*args: Any, **kwargs: Any) -> Any:
            state = runner.execute_model_state
            pending = state and recorder.prepare_output(state.input_batch)
            output = sample_tokens(*args, **kwargs)
            if pending:
                sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
                pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
                output.aux_output_connector_output = pending.process_output()
            return output

        runner.execute_model, runner.sample_tokens = begin_and_execute, sample_and_record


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


def _extend_runner(runner: Any) -> None:
    sample = runner.sample

    def sample_and_report(hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def inputs() -> tuple[Tensor, Tensor]:
            temperatures = runner.sampler.sampling_states.temperature
            temperatures = getattr(temperatures, "gpu", temperatures)
            return hidden[batch.logits_indices], temperatures[batch.expanded_idx_mapping]

        result = sample(hidden, batch, *args, **kwargs)
        _report(runner.model, result[0], inputs)
        return result

    runner.sample = sample_and_report


def _report(model: Any, output: Any, inputs: Inputs) -> None:
    table = output.logprobs_tensors
    if table is None or table.logprobs.shape[1] == 1:
        return
    try:
        hidden, temperatures = inputs()
        # The head runs again, because the grammar and the sampler have changed the logits in place.
        logits = model.compute_logits(hidden).float()
        if temperatures is not None:
            logits /= torch.where(temperatures < GREEDY, 1.0, temperatures)[:, None]
        sampled = table.logprob_token_ids[:, :1]
        tempered = logits.log_softmax(-1).gather(1, sampled.long())
    except (AttributeError, TypeError):
        # vLLM does not promise these names. Sampling goes on, and `log_ratio` raises.
        logger.exception("This vLLM cannot report what log_ratio needs.")
        return
    output.logprobs_tensors = table._replace(
        logprob_token_ids=_inserted(table.logprob_token_ids, torch.full_like(sampled, TEMPERED)),
        logprobs=_inserted(table.logprobs, tempered),
    )


def _inserted(table: Tensor, column: Tensor) -> Tensor:
    """The sampled token keeps the first column, and the last column drops out."""
    return torch.cat([table[:, :1], column, table[:, 1:-1]], 1)
