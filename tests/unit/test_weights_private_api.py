"""These fail when a library moves or changes something that weights/private_api.py uses."""

import http.server
import sys
import threading
from datetime import timedelta

import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, MixtralConfig

from weights import private_api


def test_the_loading_rules_lead_from_the_saved_names_to_those_in_memory(tmp_path):
    # Its experts are fused in memory, and apart in a checkpoint.
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 4, "num_local_experts": 2}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(**sizes, **heads, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config)
    load_as = private_api.loading_rules(model)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert {load_as(name)[0] for name in saved} == model.state_dict().keys() - {"lm_head.weight"}
    up = load_as("model.layers.0.block_sparse_moe.experts.1.w3.weight")
    assert up == ("model.layers.0.mlp.experts.gate_up_proj", (1, 1))
    assert private_api.tied_tensors(model) == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_head_that_drafts_tokens_is_known_to_be_unused(family):
    assert "^mtp.*" in private_api.unused_tensors(family("qwen3_next").base)


def test_peft_adapts_nothing_without_targets(family):
    model = family("qwen3_moe").new_adapter(1, target_modules=private_api.no_targets())
    assert not any("lora_" in name for name in model.state_dict())


def test_causal_models_are_known_by_their_type():
    assert (private_api.is_causal("llama"), private_api.is_causal("t5")) == (True, False)


def test_relative_imports(tmp_path):
    (tmp_path / "modeling.py").write_text("import os\nfrom .layers import Block\n")
    assert private_api.relative_imports(tmp_path / "modeling.py") == ["layers"]


def test_the_gguf_reader_has_its_functions():
    for name in ("read_gguf_metadata", "get_gguf_tokenizer", "convert_gguf_tokenizer"):
        assert callable(getattr(private_api.gguf_reader(), name))


def test_a_stream_from_the_hub_has_our_headers_and_the_hubs(monkeypatch):
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(206)
            self.end_headers()
            self.wfile.write(f"{self.headers['Range']} {self.headers['User-Agent']}".encode())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with private_api.stream_from_hub(url, {"Range": "bytes=0-7"}, 30) as reply:
            text = reply.read().decode()
    assert text.startswith("bytes=0-7 ") and "hf_hub" in text


def test_a_process_group_is_made_without_a_default_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.HashStore()
    group = private_api.process_group("alone", 1, 0, "gloo", store, timedelta(seconds=30))
    group.broadcast(torch.ones(1), 0).wait()
    assert (group.rank(), group.size(), torch.distributed.is_initialized()) == (0, 1, False)
