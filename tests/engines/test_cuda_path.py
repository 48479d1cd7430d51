"""The torch engine's path for CUDA. With no GPU, its kernel runs in Triton's interpreter."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deployments.backends.pytorch import sampler, start, step, transfers
from tests.support import families
from tests.support.engines import Engine, need
from tests.support.families import ids
from tests.support.models import TOLERANCE, assert_true_to, gap, logprobs

need("triton")
pytestmark = pytest.mark.extended

from triton.runtime.interpreter import InterpretedFunction  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

from deployments.backends.pytorch.cuda import kernel  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setattr(start, "_paths", lambda *_: [(start._paged, "")])
    if DEVICE == "cpu":
        # TRITON_INTERPRET=1 does this, but only if it is set before anything has imported Triton.
        monkeypatch.setattr(kernel, "attend", InterpretedFunction(kernel.attend.fn))
        monkeypatch.setattr(
            JITFunction, "__call__", lambda self, *a, **k: InterpretedFunction(self.fn)(*a, **k)
        )


def paged(model, **options):
    return Engine(model.source, context=512, device=DEVICE, kernels=False, **options)


# Sinks and a window; recurrent layers; narrow values; borrowed keys and heads of two widths.
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "deepseek_v3", "gemma4"])
def test_logprobs_are_true(family, name):
    model = family(name)
    engine = paged(model, max_batch_tokens=100)
    version, sequence = engine.load(model.adapter(1)), ids(30, 2)
    base = engine.add(ids(150), n=2, max_tokens=3)
    adapted = engine.add(ids(21, 1), n=2, version=version, temperature=0.7, max_tokens=4)
    scored = engine.score(sequence, version, start=3)
    engine.run()
    assert_true_to(model.base, base)
    assert_true_to(model.adapter(1), adapted, 0.7, unlike=model.base)
    assert gap(scored.logprobs, logprobs(model.adapter(1), sequence[:3], sequence[3:])) < TOLERANCE


def test_heads_of_an_odd_count_and_width_in_16_bits(tmp_path):
    """The interpreter has no bfloat16."""
    shape = {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 24}
    model = families.build(tmp_path, "olmo3", initializer_range=0.1, **shape)
    engine = paged(model, dtype="float16")
    [rollout] = engine.add(ids(90), max_tokens=4).rollouts
    engine.run()
    assert gap(rollout.logprobs, logprobs(model.base, ids(90), rollout.token_ids)) < 0.02


class Operations(TorchDispatchMode):
    """Counts what would be launched on a GPU, and what would make the host wait for one."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__.partition(".")[0]
        if name in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"):
            self.counts["wait"] += 1
        elif name == "lift_fresh":  # a tensor that is made of the host's data
            self.counts["upload"] += 1
        elif function._schema.is_mutable or not _is_view(result, args):
            self.counts[name] += 1
        return result


def _is_view(result, args):
    tensors = result if isinstance(result, list | tuple) else [result]
    if not (args and torch.is_tensor(args[0]) and torch.is_tensor(tensors[0])):
        return False
    return tensors[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()


def one_decode_step(engine, version, lengths, monkeypatch):
    operations = Operations()

    def counted(name, function):
        def call(*args, **kwargs):
            operations.counts[name] += 1
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        # The count does not depend on what the kernel computes, and the interpreter is slow.
        launch = counted("attention", lambda query, cache, output, *_, **__: output.zero_())
        patch.setattr(kernel, "attend", type("Kernel", (), {"__getitem__": lambda *_: launch})())
        for seed, length in enumerate(lengths):
            engine.add(ids(length, seed), version=version, temperature=0.7, max_tokens=4)
        while engine.backend._scheduler.waiting or any(
            sequence.pending > 1 for sequence in engine.backend._scheduler.running
        ):
            engine.step()
        operations.counts.clear()
        for module in (step, sampler, transfers):
            patch.setattr(module, "upload", counted("upload", transfers.upload))
        patch.setattr(sampler, "download", counted("wait", transfers.download))
        patch.setattr(torch.Tensor, "tolist", counted("wait", torch.Tensor.tolist))
        with operations:
            engine.step()
        counts = operations.counts.copy()
        engine.run()
    del counts["zero_"]
    return counts


def steady_counts(model, monkeypatch):
    """Those of a step that decodes with an adapter, which must be the same for any batch."""
    engine = paged(model, dtype="float16", max_sequences=256, max_batch_tokens=1 << 16)
    version = engine.load(model.adapter(1))
    few = one_decode_step(engine, version, [5, 9], monkeypatch)
    assert one_decode_step(engine, version, [400, *range(1, 100)], monkeypatch) == few
    assert (few["upload"], few["wait"]) == (1, 1)
    return few


def test_a_layer_takes_one_call_of_attention_and_few_operations(tmp_path, monkeypatch):
    one, three = (
        steady_counts(
            families.unnamed(tmp_path / n, "qwen3", num_hidden_layers=int(n)), monkeypatch
        )
        for n in "13"
    )
    assert (one["attention"], three["attention"]) == (1, 3)
    assert (three.total() - one.total()) / 2 <= 40


def test_a_hybrid_mixture_has_a_steady_count_too(family, monkeypatch):
    assert steady_counts(family("qwen3_next"), monkeypatch)["attention"] == 2


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from deployments.backends.pytorch.cuda import kernel

for kind, size, width, lines, window in (
    ("bf16", 2, 128, 4, 0),
    ("bf16", 2, 128, 256, 128),
    ("fp16", 2, 512, 256, 0),
    ("fp32", 4, 128, 256, 0),
):
    constants = dict(HEADS=32, KV_HEADS=8, WIDTH=width, WINDOW=window, SINKS=bool(window))
    constants |= kernel.block_sizes(lines, width, size)
    signature = dict.fromkeys(("query", "cache", "output"), f"*{kind}")
    signature |= dict(tiles="*i32", table="*i32", sinks=f"*{kind}", scale="fp32")
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(6)}
    source = triton.compiler.ASTSource(kernel.attend, signature, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": kernel.STAGES})
    assert built.asm["cubin"]
    print(built.metadata.shared)
"""


def test_the_kernel_compiles_for_an_h100(tmp_path):
    """In another process, since the interpreter changes Triton's functions for good."""
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared_bytes = [int(line) for line in done.stdout.split()]
    assert len(shared_bytes) == 4
    assert max(shared_bytes) <= 99 << 10  # what the smaller GPUs since Ampere have
