"""The model that `verify` trusts gives float32's numbers, without float32's memory."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rollgraph import InvalidRequest
from tests.support import families, models
from tests.support.engines import need
from tests.support.families import Family, ids
from tests.support.models import gap, logprobs
from weights import reference, verify
from weights.model.describe import describe


def loaded(source):
    return reference.load(describe("m", str(source), None, None))


def distance(model, other):
    return gap(*(logprobs(one, ids(10), ids(10, 1)) for one in (model, other)))


def rewritten(source, folder, change, **config):
    shutil.copytree(source, folder)
    file = folder / "model.safetensors"
    save_file(change(load_file(Path(source) / file.name)), file, {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


# Experts and a convolution that is read from outside; a constant that 16 bits would round.
@pytest.mark.parametrize("name", ["qwen3_next", "gemma3"])
def test_a_checkpoint_in_16_bits_is_computed_in_float32(tmp_path, name):
    def as_released(tensors):
        return {k: v if v.dim() == 1 else v.bfloat16() for k, v in tensors.items()}

    built = families.build(tmp_path / "wide", name, hidden_size=96)
    whole = Family(str(rewritten(built.source, tmp_path / "narrow", as_released)))
    model = loaded(whole.source)
    assert distance(model, whole.base) < 1e-5
    whole.adapter(1).save_pretrained(tmp_path / "adapter")
    verify._put_on(model, tmp_path / "adapter", multimodal=name == "gemma3")
    assert distance(model, whole.adapter(1)) < 1e-5
    assert {p.dtype for k, p in model.named_parameters() if "o_proj.base" in k} == {torch.bfloat16}


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the process's maps")
def test_the_layers_stay_in_the_checkpoints_file(micro, tmp_path):
    def halved(tensors):
        return {name: tensor.bfloat16() for name, tensor in tensors.items()}

    model = loaded(folder := rewritten(micro.source, tmp_path / "m", halved))
    logprobs(model, ids(5), ids(5))
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if str(folder) in m.path]
    mapped = [range(*(int(end, 16) for end in one.addr.split("-"))) for one in maps]
    matrices = [p for p in model.model.layers.parameters() if p.dim() == 2]
    assert matrices
    assert all(any(p.data_ptr() in span for span in mapped) for p in matrices)


def test_float8_is_unpacked(micro, tmp_path):
    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            blocks = [side // 16 for side in tensors[name].shape]
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)
        return tensors

    expected = micro.load()
    for name, parameter in expected.named_parameters():
        kind = torch.float8_e4m3fn if "_proj" in name else torch.bfloat16
        parameter.data = (parameter.data * 64).to(kind).float() / 64
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    folder = rewritten(micro.source, tmp_path / "m", packed, quantization_config=settings)
    assert distance(loaded(folder), expected) < 1e-4


def test_what_transformers_cannot_load_is_named(micro, tmp_path):
    settings = {"quant_method": "hqq", "quant_config": {}}
    folder = rewritten(micro.source, tmp_path / "m", dict, quantization_config=settings)
    with pytest.raises(InvalidRequest, match=r"needs `against`.*(?i:hqq)"):
        loaded(folder)


@pytest.mark.extended
@pytest.mark.parametrize("bits", [4, 6])
def test_mlxs_quantization_is_unpacked(micro, tmp_path, bits):
    need("mlx_lm")
    from mlx_lm import convert

    packed = models.quantized_for_mlx(micro.source, tmp_path / "packed", bits)
    convert(packed, str(tmp_path / "plain"), dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype="bfloat16")
    for parameter in expected.parameters():
        parameter.data = parameter.data.float()
    assert distance(loaded(packed), expected) < 0.01 < distance(micro.base, expected)
