"""Run in vLLM's unpacked source: it then builds with no oneDNN, and runs with no triton-cpu."""

from pathlib import Path


def replace(path: str, old: str, new: str) -> None:
    text = Path(path).read_text()
    assert old in text, (path, old)
    Path(path).write_text(text.replace(old, new))


cmake = "cmake/cpu_extension.cmake"
replace(cmake, "VERSION_GREATER_EQUAL 12.3", "VERSION_GREATER_EQUAL 12.2")  # Debian 12's g++
replace(cmake, "set (ENABLE_NUMA TRUE)", "set (ENABLE_NUMA FALSE)")
replace(cmake, "# Build oneDNN for GEMM kernels\nif (", "if (FALSE) # (")
replace(cmake, " numa dnnl_ext)", ")")
replace(cmake, '        "csrc/cpu/dnnl_kernels.cpp"\n', "")
replace(
    "csrc/cpu/torch_bindings.cpp",
    "  // Quantization\n#if defined(__AVX512F__) || defined(__AVX2__) || ",
    "  // Quantization\n#if ",
)
replace("setup.py", "rust_extensions=rust_extensions,", "rust_extensions=[],")
replace("setup.py", '"py.typed",', '"py.typed", "_C*.so",')

# Other processors have a model runner that needs no Triton. Let x86 use it too.
platform = "vllm/platforms/cpu.py"
replace(
    platform, "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:", "if False:"
)
replace(
    platform, "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86", "not HAS_TRITON"
)
replace("csrc/cpu/torch_bindings.cpp", "#ifdef VLLM_STANDALONE_CPU_MRV2", "#if 1")
replace(
    cmake,
    '        "csrc/cpu/topk_topp_exact.cpp"\n',
    '        "csrc/cpu/topk_topp_exact.cpp" "csrc/cpu/block_table.cpp"'
    ' "csrc/cpu/input_batch.cpp"\n',
)

# The kernels that use bfloat16 instructions are not built, so vLLM must not count on them.
for path in (
    platform,
    "vllm/model_executor/layers/utils.py",
    "vllm/model_executor/layers/mamba/ops/cpu/causal_conv1d.py",
    "vllm/model_executor/layers/mamba/ops/cpu/gdn_attention.py",
):
    replace(path, "torch.cpu._is_avx512_bf16_supported()", "False")
