"""Images: SmolVLM-256M through a graph on each backend, and tiles on a tiny model."""

import base64
import http.server
import io
import threading
from functools import partial
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor

from deployments.router.images import Images
from deployments.router.prompts import Prompts
from deployments.settings import ImageSettings
from rollgraph import InvalidAdapter, InvalidRequest
from rollgraph._options import Options
from tests.support.docs import block
from tests.support.engines import ALL, Engine, need
from tests.support.graphs import pool, with_openblas
from tests.support.models import TOLERANCE, gap

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(colour, size=(96, 64), format="PNG"):
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((8, 8, size[0] - 8, size[1] - 8), colour)
    image.save(file, format)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which colour is it?"}]}]


RED, BLUE = drawing("red"), drawing("blue")


class Reference:
    def __init__(self, source, **options):
        self.processor, self.options = Idefics3Processor.from_pretrained(source), options
        self.base = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        self._features = {}

    def adapted(self, target_modules=r".*text_model.*_proj"):
        torch.manual_seed(0)
        model = get_peft_model(self.base, LoraConfig(r=4, target_modules=target_modules))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.02)
        return model.eval()

    @torch.no_grad()
    def assert_true(self, files, prompt, output, got):
        text = self.processor.apply_chat_template(
            chat(*"x" * len(files)), add_generation_prompt=True
        )
        images = [[Image.open(io.BytesIO(file)) for file in files]]
        inputs = self.processor(images, [text], return_tensors="pt", **self.options)
        assert inputs["input_ids"][0].tolist() == prompt
        if (key := tuple(files)) not in self._features:
            self._features[key] = self.base.get_image_features(
                inputs["pixel_values"], inputs["pixel_attention_mask"]
            )
        seen = {"image": self._features[key]}
        logits = self.base(torch.tensor([prompt + output]), mm_encoder_outputs=seen).logits
        table = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert gap(got, table[range(len(output)), output].tolist()) < TOLERANCE


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("vision"), AutoConfig.from_pretrained(SMOLVLM)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "initializer_range": 0.2}
    config.text_config.update({**shape, "num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update({**shape, "image_size": 128})
    config.initializer_range = 0.2
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}
    Idefics3Processor.from_pretrained(SMOLVLM, image_seq_len=4, **sizes).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("torch", {"max_batch_tokens": 7}),
        ("torch", {"kernels": False}),
        ("mlx", {"prefill_step_size": 7}),
    ],
)
def test_tiles_of_several_images_under_an_adapter(small, backend, options):
    need(*["mlx_vlm"] * (backend == "mlx"))
    engine, reference = Engine(small, backend, **options), Reference(small)
    prompts, version = Prompts(engine.info, None, {}), engine.load(reference.adapted())
    images = Images(engine.info, ImageSettings(), prompts)
    for files in (
        [RED, drawing("green", (20, 300), "JPEG")],
        [BLUE, drawing("green", (20, 300), "JPEG")],
    ):
        messages, urls = images.gather(chat(*map(data_url, files)), None)
        read = images.read(urls)
        prompt, _ = prompts.encode(messages, Options(), images=[image.spelling for image in read])
        group = engine.add(prompt, 2, version, pictures=images.locate(read, prompt, "prompt"))
        engine.run()
        for rollout in group.rollouts:
            reference.assert_true(files, prompt, rollout.token_ids, rollout.logprobs)


@pytest.fixture(scope="module")
def site():
    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/moved": 302, "/none": 404}.get(self.path, 200))
            self.send_header("location", "/red")
            self.end_headers()
            self.wfile.write(bytes(200_000) if self.path == "/large" else RED)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked = asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def seeing(cluster, site):
    need("vllm", "mlx_vlm")
    vllm = {"max_lora_rank": 8, "kv_cache_memory_bytes": 1 << 27, "skip_mm_profiling": True}
    own = {"vllm": {"engine": vllm}, "mlx": {"runtime_env": with_openblas()}}
    pools = [pool(name, backend=name, max_sequences=4, **own.get(name, {})) for name in ALL]
    images = {"splitting": False, "hosts": [f"127.0.0.1:{site.server_port}"], "max_count": 2}
    images |= {"max_mb": 0.1, "max_megapixels": 1}
    with cluster.deploy(
        model=SMOLVLM, max_model_len=512, images=images, pools=pools, hang_timeout_s=400
    ) as graph:
        graph.wait_for_replicas(3)
        yield graph


@pytest.fixture(scope="module")
def trained(seeing):
    reference = Reference(SMOLVLM, do_image_splitting=False)
    seeing.client.publish(reference.adapted())
    return reference


@pytest.mark.parametrize("backend", ALL)
def test_smolvlm_sees_each_image_and_is_true(seeing, trained, backend):
    for file, colour in ((RED, "red"), (BLUE, "blue")):  # the same ids, one after the other
        [group] = seeing.client.generate(
            [chat(data_url(file))], pool=backend, temperature=0, max_tokens=2
        )
        [rollout] = group.rollouts
        assert colour in rollout.text.lower()
        trained.assert_true([file], group.prompt_token_ids, rollout.token_ids, rollout.logprobs)


def test_images_go_with_a_continuation_and_a_scoring(seeing, trained):
    client, options = seeing.client, {"pool": "torch", "seed": 0, "ignore_eos": True}
    [group] = client.generate([chat(data_url(RED))], max_tokens=1, **options)
    group.rollouts[0].finish_reason, prompt = "abort", group.prompt_token_ids
    [rollout] = client.continue_rollouts([group], max_tokens=3)[0].rollouts
    trained.assert_true([RED], prompt, rollout.token_ids, rollout.logprobs)
    sequences = [prompt + rollout.token_ids]
    [score] = client.score(
        sequences, start=len(prompt), images=group.options["images"], pool="torch"
    )
    assert gap(score.logprobs, rollout.logprobs) < TOLERANCE
    assert client.tokenize(chat(data_url(RED))) == prompt
    with pytest.raises(InvalidRequest, match="tokens of an image that images lacks"):
        client.score(sequences)


def test_a_session_takes_no_turn_that_saw_another_image(seeing):
    options = {"pool": "torch", "session": "looks", "max_tokens": 1}
    [first] = seeing.client.generate([chat(data_url(RED))], **options)
    history = first.prompt_token_ids + first.rollouts[0].token_ids
    for file in (BLUE, RED):
        seeing.client.generate([history], images=[data_url(file)], **options)
    assert [sum(branch.mask) for branch in seeing.client.trajectory("looks")] == [1, 2]


def test_the_chat_route_fetches_from_an_allowed_host(seeing, site):
    completions = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none").chat.completions
    options = {"model": SMOLVLM, "max_tokens": 2, "temperature": 0, "extra_body": {"pool": "torch"}}
    reply = completions.create(messages=chat(f"http://127.0.0.1:{site.server_port}/red"), **options)
    assert "red" in reply.choices[0].message.content.lower()
    assert completions.create(messages=[{"role": "user", "content": "Hi"}], **options).choices


def test_the_docs_example(seeing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.png").write_bytes(RED)
    client = SimpleNamespace(generate=partial(seeing.client.generate, pool="torch"))
    exec(block("photo.png"), given := {"client": client})
    assert given["group"].options["images"] == [data_url(RED)]


def test_bad_images_are_refused_by_name(seeing, site):
    here, site.asked[:] = f"127.0.0.1:{site.server_port}", []
    for urls, named in [
        ([f"http://localhost:{site.server_port}/red"], "not in the setting images.hosts"),
        ([f"http://{here}/moved"], "answered 302"),
        ([f"http://{here}/large"], "max_mb"),
        (["red.png"], "neither a base64 data URL"),
        ([data_url(RED), data_url(RED[:200])], r"images\[1\]: it is not a whole PNG"),
        ([data_url(drawing("red", format="TIFF"))], "not a whole PNG"),
        ([data_url(drawing("red", (1200, 1200)))], "max_megapixels"),
        ([data_url(RED)] * 3, "max_count"),
    ]:
        with pytest.raises(InvalidRequest, match=named):
            seeing.client.generate([chat(*urls)])
    assert site.asked == ["/moved", "/large"]
    with pytest.raises(InvalidRequest, match="<image> 0 times, for 1 images"):
        seeing.client.generate(["Look."], images=[data_url(RED)])
    with pytest.raises(InvalidAdapter, match="vision encoder"):
        seeing.client.publish(Reference(SMOLVLM).adapted(["q_proj"]))
