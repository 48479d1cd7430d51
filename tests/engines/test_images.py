"""Images on a tiny vision model: its tiles on each backend, and a graph in this process."""

import contextlib
import http.server
import threading

import anthropic
import openai
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor

from deployments.backends import BACKENDS
from deployments.backends.base import EngineSpec
from deployments.backends.vllm.arguments import engine_arguments
from rollgraph import InvalidRequest
from tests.support import memory
from tests.support.docs import block
from tests.support.engines import SMALL_VLLM, Engine, Pool, assert_ratio_is_1, need
from tests.support.images import BLUE, RED, SMOLVLM, Reference, chat, data_url, drawing
from tests.support.models import TOLERANCE, gap
from weights.model.describe import describe


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("vision"), AutoConfig.from_pretrained(SMOLVLM)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "initializer_range": 0.2}
    config.text_config.update({**shape, "num_key_value_heads": 1, "head_dim": 32})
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
        pytest.param("mlx", {"prefill_step_size": 7}, marks=pytest.mark.extended),
        pytest.param("vllm", {**SMALL_VLLM, "skip_mm_profiling": True}, marks=pytest.mark.extended),
    ],
)
def test_tiles_of_several_images_under_an_adapter(small, backend, options):
    need(*["mlx_vlm"] * (backend == "mlx"))
    pool, reference = Pool(Engine(small, backend, context=512, **options)), Reference(small)
    with contextlib.closing(pool.backend):
        targets = ["all-linear"] if pool.capabilities.adapts_towers else []
        version = pool.load(adapted := reference.adapted(*targets))
        for first in (RED, BLUE):
            files = [first, drawing("green", (20, 300), "JPEG")]
            messages = chat(*map(data_url, files))
            [group] = pool.generate([messages], n=2, version=version, max_tokens=8)
            for rollout in group.rollouts:
                output = rollout.token_ids, rollout.logprobs
                reference.assert_true(files, group.prompt_token_ids, *output)
        others = pool.generate([chat(data_url(RED)), "Hello"], version=version, max_tokens=4)
        assert_ratio_is_1(adapted, [group, *others])


def test_vllm_resizes_with_pillow_even_where_torchvision_is_installed(small):
    spec = EngineSpec(describe(small, small, None, None))
    assert engine_arguments(spec, BACKENDS["vllm"]())["mm_processor_kwargs"]["backend"] == "pil"
    with pytest.raises(ValueError, match="mm_processor_kwargs: rollgraph sets"):
        BACKENDS["vllm"](mm_processor_kwargs={})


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
def seeing(small, site):
    images = {"splitting": False, "hosts": [f"127.0.0.1:{site.server_port}"], "max_count": 2}
    images |= {"max_mb": 0.1, "max_megapixels": 1}
    with memory.deploy(model=small, dtype="float32", max_model_len=512, images=images) as graph:
        yield graph


@pytest.fixture(scope="module")
def trained(seeing, small):
    reference = Reference(small, do_image_splitting=False)
    seeing.client.publish(reference.adapted())
    return reference


def test_images_go_with_a_continuation_and_a_scoring(seeing, trained):
    client, options = seeing.client, {"seed": 0, "ignore_eos": True}
    [group] = client.generate([chat(data_url(RED))], max_tokens=1, **options)
    group.rollouts[0].finish_reason, prompt = "abort", group.prompt_token_ids
    [rollout] = client.continue_rollouts([group], max_tokens=3)[0].rollouts
    trained.assert_true([RED], prompt, rollout.token_ids, rollout.logprobs)
    sequences = [prompt + rollout.token_ids]
    [score] = client.score(sequences, start=len(prompt), images=group.options["images"])
    assert gap(score.logprobs, rollout.logprobs) < TOLERANCE
    assert client.tokenize(chat(data_url(RED))) == prompt
    with pytest.raises(InvalidRequest, match="tokens of an image that images lacks"):
        client.score(sequences)
    groups = [group, *client.generate(["No image"], max_tokens=2, **options), group]
    for score, scored in zip(client.score(groups), groups, strict=True):
        assert gap(score.logprobs, scored.rollouts[0].logprobs) < TOLERANCE


def test_a_session_takes_no_turn_that_saw_another_image(seeing):
    options = {"session": "looks", "max_tokens": 1}
    [first] = seeing.client.generate([chat(data_url(RED))], **options)
    history = first.prompt_token_ids + first.rollouts[0].token_ids
    for file in (BLUE, RED):
        seeing.client.generate([history], images=[data_url(file)], **options)
    assert [sum(branch.mask) for branch in seeing.client.trajectory("looks")] == [1, 2]


def test_a_chat_with_a_new_image_in_each_turn_is_one_trajectory(seeing):
    messages, tokens, options = [], [], {"session": "sees", "max_tokens": 3, "seed": 0}
    for file in (RED, BLUE):
        messages += chat(data_url(file))
        [group] = seeing.client.generate([messages], **options)
        assert group.prompt_token_ids[: len(tokens)] == tokens
        tokens = group.prompt_token_ids + group.rollouts[0].token_ids
        messages += [{"role": "assistant", "content": group.rollouts[0].text}]
    seeing.kill("router")
    [trajectory] = seeing.client.trajectory("sees")
    assert (trajectory.token_ids, trajectory.images) == (tokens, group.options["images"])
    assert (len(trajectory.images), trajectory.image_layout) == (2, group.image_layout)
    [edited] = seeing.client.generate([chat(data_url(BLUE)) + messages[1:-1]], **options)
    assert edited.rollouts[0].turn.reason == "edited"


def test_the_chat_route_fetches_from_an_allowed_host(seeing, site, trained):
    completions = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none").chat.completions
    options = {"model": "default", "max_tokens": 2, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True}
    reply = completions.create(messages=chat(f"http://127.0.0.1:{site.server_port}/red"), **options)
    [choice] = reply.choices
    logprobs = [token.logprob for token in choice.logprobs.content]
    trained.assert_true([RED], reply.prompt_token_ids, choice.token_ids, logprobs)
    plain = completions.create(messages=[{"role": "user", "content": "Hi"}], **options)
    assert plain.choices[0].finish_reason in ("stop", "length")


def test_images_over_the_responses_api_and_anthropics(seeing, site, trained):
    question = "Which colour is it?"
    extra = {"return_token_ids": True, "logprobs": True, "max_tokens": 2}
    options = {"model": "default", "extra_body": extra}
    parts = [{"type": "input_image", "image_url": data_url(RED)}]
    said = [{"role": "user", "content": [*parts, {"type": "input_text", "text": question}]}]
    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none") as api:
        replies = [api.responses.create(input=said, **options)]
    with anthropic.Anthropic(base_url=seeing.url, api_key="none") as api:
        for source in (
            {"type": "base64", "media_type": "image/png", "data": data_url(RED).partition(",")[2]},
            {"type": "url", "url": f"http://127.0.0.1:{site.server_port}/red"},
        ):
            blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
            said = [{"role": "user", "content": blocks}]
            replies.append(api.messages.create(messages=said, max_tokens=2, **options))
    for reply in replies:
        logprobs = [entry["logprob"] for entry in reply.logprobs]
        trained.assert_true([RED], reply.prompt_token_ids, reply.token_ids, logprobs)


def test_the_docs_examples(seeing, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.png").write_bytes(RED)
    exec(block("photo.png"), given := {"client": seeing.client})
    assert given["group"].options["images"] == [data_url(RED)]
    exec(block("batch.forward(vision_model)"), given | {"vision_model": trained.base}, found := {})
    assert found["ratio"].sub(1).abs().max() < TOLERANCE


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
