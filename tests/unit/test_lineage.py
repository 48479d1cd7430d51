"""An adapter gets the base weights that it was made on, or is refused."""

import asyncio
import copy
import http.server
import json
import shutil
import threading
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from deployments.config import load
from deployments.settings import resolve
from rollgraph import InvalidAdapter, Unavailable
from rollgraph.export import adapters, checkpoints
from rollgraph.export.sender import Sender
from rollgraph.protocol import wire
from tests.support import hub, memory, models
from tests.support.engines import need
from weights.adapter import VersionKey
from weights.model.describe import describe
from weights.publishing.full_weights import FullWeightsPublisher
from weights.publishing.publisher import Publisher
from weights.store.versions import VersionStore

OTHER_WEIGHTS = "made on .* with other weights than the graph's model"


class Desk:
    """A publisher and its store, with no graph round them."""

    def __init__(self, model, state_dir, **config):
        config = load({"model": model.source, "state_dir": str(state_dir), **config})
        settings = resolve(config, Path.cwd(), cluster_has_gpus=False)[0]
        self.store = VersionStore(memory.Runtime(None), settings, model.fingerprint)
        self._publisher = Publisher(settings, model, self.store)
        self._full_weights = FullWeightsPublisher(self._publisher)

    def publish(self, source, config=None):
        """Returns the number of the base that the new version runs on."""
        head = wire.NewVersionRequest(None, "default", uuid.uuid4().hex, {}, None)
        if full := checkpoints.read(source, config):
            sending = Sender().send(
                full, lambda route, r: getattr(self._full_weights, route.method)(r), head
            )
        else:
            config, tensors = adapters.export(source, config)
            request = wire.PublishRequest(**vars(head), config=config, tensors=tensors)
            sending = self._publisher.publish(request)
        return self.store.record(VersionKey("default", asyncio.run(sending))).base

    def folder(self, number):
        return self.store.path(VersionKey("default", number))


@pytest.fixture(scope="module")
def described(tiny):
    return describe(tiny.source, tiny.source, None, None)


@pytest.fixture
def desk(described, tmp_path):
    return Desk(described, tmp_path / "state")


@pytest.fixture(autouse=True)
def no_hub(tiny, monkeypatch, tmp_path, request):
    if "smol" not in request.fixturenames:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def on(base, **config):
    config = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **config}
    return get_peft_model(base, LoraConfig(**config))


def nudged(model, size, part=""):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.data += size * torch.randn_like(parameter)
    return model


def naming(name, model):
    """The arguments of a publish that has only a name to go by."""
    config = copy.copy(model.peft_config["default"])
    config.base_model_name_or_path = name
    return get_peft_model_state_dict(model), config


@pytest.mark.parametrize(
    ("size", "part"), [(1e-6, ""), (1e-3, "layers.1.self_attn.v_proj"), (0.1, "model.norm")]
)
def test_a_live_model_on_other_weights_is_refused_whatever_its_name(desk, tiny, size, part):
    with pytest.raises(InvalidAdapter, match=f"{OTHER_WEIGHTS} '{tiny.source}'"):
        desk.publish(on(nudged(tiny.load(), size, part)))
    assert desk.store.versions("default") == []


def test_the_same_weights_are_accepted_in_any_form(desk, tiny):
    def resized(model):
        model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
        return on(model)

    def mirrored(model):
        model.name_or_path = "someone/another-name"
        return on(model)

    def fused(model):
        mlp = model.model.layers[0].mlp
        mlp.gate_up_proj = torch.nn.Linear(64, 192)
        del mlp.gate_proj, mlp.up_proj
        return on(model)

    def merged(model):
        (model := on(model)).merge_adapter()
        return model

    def unmerged(model):
        (model := on(model, init_lora_weights=True)).train()
        nudged(model, 0.02, "lora_B").merge_adapter()
        model.unmerge_adapter()
        return model

    forms = [
        *(resized, mirrored, fused, merged, unmerged),
        lambda model: unmerged(model.bfloat16()),
        lambda model: on(model.half()),
        lambda model: on(model.bfloat16().float()),
        lambda model: on(model.bfloat16().half()),
        lambda model: torch.nn.DataParallel(on(model)),
    ]
    assert [desk.publish(form(tiny.load())) for form in forms] == [0] * len(forms)


def test_an_adapter_lands_on_the_stored_weights_that_it_was_made_on(desk, tiny, tmp_path):
    first, second = (desk.publish(nudged(tiny.load(), size)) for size in (1e-5, 2e-5))
    for size, base in [(2e-5, second), (0, 0), (1e-5, first)]:
        assert desk.publish(on(nudged(tiny.load(), size))) == base
    on(AutoModelForCausalLM.from_pretrained(desk.folder(second))).save_pretrained(tmp_path / "a")
    assert desk.publish(tmp_path / "a") == second
    # A name outlasts training, so the graph's own says nothing.
    assert desk.publish(*naming(tiny.source, tiny.adapter(1))) == second
    assert desk.publish(desk.folder(second + 3)) == first  # a stored adapter names its base
    with pytest.raises(InvalidAdapter, match=r"v000099.*not stored"):
        desk.publish(*naming(str(desk.folder(99)), tiny.adapter(1)))


def test_a_folder_is_judged_by_the_checkpoint_that_it_names(desk, tiny, tmp_path, monkeypatch):
    tiny.load().bfloat16().save_pretrained(tmp_path / "copy", max_shard_size="5MB")
    tiny.retrained(1).save_pretrained(tmp_path / "sft")
    for name, folder in [("org/mirror", "copy"), ("org/tuned", "sft")]:
        cached = hub.cached(monkeypatch, tmp_path / "hub", "models", name)
        shutil.copytree(tmp_path / folder, cached, dirs_exist_ok=True)
    quantized = f"unsloth/{Path(tiny.source).name}-unsloth-bnb-4bit"
    for name in (None, str(tmp_path / "copy"), "/on/another/machine", "org/mirror", quantized):
        assert desk.publish(*naming(name, tiny.adapter(1))) == 0
    tiny.adapter(1).save_pretrained(folder := tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    for name in (str(tmp_path / "sft"), "org/tuned", "org/unreachable"):
        config["base_model_name_or_path"] = name
        (folder / "adapter_config.json").write_text(json.dumps(config))
        for source in [(folder,), naming(name, tiny.adapter(1))]:
            with pytest.raises(InvalidAdapter, match=f"made on '{name}'.*'{tiny.source}'"):
                desk.publish(*source)


def test_a_quantized_copy_with_rescaled_norms_suits_a_pool_that_has_one(described, tiny, tmp_path):
    desk = Desk(described, tmp_path, pools=[{"backend": "vllm", "model": "org/copy-AWQ"}])
    assert desk.publish(on(nudged(tiny.load(), 0.3, "layernorm"))) == 0
    with pytest.raises(InvalidAdapter, match=OTHER_WEIGHTS):
        desk.publish(on(tiny.new_retrained(1)))


def test_a_head_node_without_the_weights_reads_a_few_bytes_once(
    described, tiny, tmp_path, monkeypatch
):
    content, sent, is_up = Path(tiny.source, "model.safetensors").read_bytes(), [], [False]

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

        def do_GET(self):
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206 if is_up[0] else 403)
            self.end_headers()
            sent.append(self.wfile.write(content[start : last + 1]))

    cached = hub.cached(monkeypatch, tmp_path / "hub", "models", "org/model")
    shutil.copy(Path(tiny.source, "config.json"), cached)
    model = replace(described, name="org/model", source="org/model", revision=hub.COMMIT)
    desk = Desk(model, tmp_path / "state")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(Unavailable, match="weights of 'org/model' cannot be read"):
            desk.publish(tiny.adapter(1))
        is_up[0] = True
        assert desk.publish(tiny.adapter(1)) == 0
        server.shutdown()
    assert sum(sent) < 50_000
    with pytest.raises(InvalidAdapter, match=OTHER_WEIGHTS):
        desk.publish(on(tiny.new_retrained(1)))


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("tied", [False, True])
def test_base_layers_in_an_adapters_file_must_be_the_graphs(described, tiny, tmp_path, tied):
    base = tiny.load() if not tied else tied_copy(tiny, tmp_path / "tied")
    desk = Desk(replace(described, source=base.name_or_path), tmp_path / "state")
    model = on(base, target_modules=["lm_head", "q_proj"])
    model.save_pretrained(tmp_path / "adapter")
    assert (desk.publish(tmp_path / "adapter"), desk.publish(model)) == (0, 0)
    from_folder, live = desk.store.versions("default")
    assert from_folder.digest == live.digest
    base.lm_head.base_layer.weight.data[-1, -1] += 0.01
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InvalidAdapter, match=r"weight is not a LoRA matrix, nor an unchanged"):
        desk.publish(tmp_path / "adapter")


def tied_copy(tiny, folder):
    config = copy.deepcopy(tiny.base.config)
    config.tie_word_embeddings = True
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.extended
def test_qlora_is_judged_by_what_is_not_quantized(desk, tiny, tmp_path):
    from peft import prepare_model_for_kbit_training
    from transformers import BitsAndBytesConfig

    def qlora(source):
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
        options = {"quantization_config": bits, "dtype": torch.bfloat16, "device_map": "cpu"}
        base = AutoModelForCausalLM.from_pretrained(source, **options)
        return on(prepare_model_for_kbit_training(base))

    assert desk.publish(qlora(tiny.source)) == 0
    tiny.retrained(1).save_pretrained(tmp_path / "sft")
    with pytest.raises(InvalidAdapter, match=OTHER_WEIGHTS):
        desk.publish(qlora(tmp_path / "sft"))


@pytest.mark.extended
@pytest.mark.parametrize("bits", [None, 4])
def test_mlx_models_are_judged_by_their_weights(desk, tiny, tmp_path, bits):
    need("mlx_lm")
    from mlx.nn import quantize
    from mlx_lm.tuner import linear_to_lora_layers
    from mlx_lm.utils import load_model

    def adapted(source, scale=5.0):
        model, _ = load_model(Path(source))
        if bits:
            quantize(model, group_size=32, bits=bits)
        model.freeze()
        linear_to_lora_layers(model, 1, {"rank": 4, "scale": scale, "dropout": 0.0})
        return model

    assert desk.publish(adapted(tiny.source)) == 0
    with pytest.raises(InvalidAdapter, match=r"scale\) is 0"):
        desk.publish(adapted(tiny.source, scale=0.0))
    tiny.retrained(1).save_pretrained(tmp_path / "sft")
    with pytest.raises(InvalidAdapter, match=OTHER_WEIGHTS):
        desk.publish(adapted(tmp_path / "sft"))


@pytest.mark.extended
def test_a_real_model_is_told_from_its_instruct_model(smol, tmp_path):
    desk, base = Desk(describe(smol.source, smol.source, None, None), tmp_path), models.SMOL[:-9]
    assert desk.publish(on(smol.load())) == 0
    with pytest.raises(InvalidAdapter, match=OTHER_WEIGHTS):
        desk.publish(on(nudged(smol.load(), 1e-5)))
    other = on(AutoModelForCausalLM.from_pretrained(base))
    for source in [(other,), naming(base, other)]:
        with pytest.raises(InvalidAdapter, match=f"made on '{base}'.*'{smol.source}'"):
            desk.publish(*source)
