"""Images on Qwen's families, whose positions follow an image's rows and columns."""

import contextlib
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from deployments.backends import BACKENDS
from rollgraph import InvalidRequest, Prompt, to_tensors
from rollgraph.export import adapters
from rollgraph.protocol import tensors
from rollgraph.protocol.images import pixels, rotary_positions
from rollgraph.types import ImageSpan
from tests.support import families, memory
from tests.support.engines import (
    SMALL_VLLM,
    Engine,
    Pool,
    assert_ratio_is_1,
    each,
    interrupted,
    need,
)
from tests.support.families import IMAGE, VISION_END, VISION_START, ids
from tests.support.images import GridReference, chat, data_url
from tests.support.models import TOLERANCE, gap
from weights.adapter import from_buffer, to_buffer
from weights.model import vision
from weights.model.describe import describe
from weights.model.info import SetupError
from weights.validate.lora import LoraChecker

OPTIONS = {
    "torch": {"max_batch_tokens": 13},
    "mlx": {"prefill_step_size": 13},
    "vllm": {**SMALL_VLLM, "max_num_batched_tokens": 96},
}
# The reference finds images by their token, so it could not follow a rollout that had sampled one.
SAMPLING = {"max_tokens": 6, "ignore_eos": True, "logit_bias": {IMAGE: -100}}


def noise(seed, width, height):
    """Any other way of resizing it would give clearly other pixels."""
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


WIDE, OTHER_WIDE, TALL = noise(0, 150, 70), noise(1, 150, 70), noise(2, 90, 900)


def on(backend, *names):
    marks = [] if backend == "torch" else pytest.mark.extended
    return [pytest.param(backend, name, marks=marks) for name in names]


def urls(*files):
    return [data_url(file) for file in files]


def without_processor(source, folder):
    left_out = shutil.ignore_patterns("*preprocessor_config.json")
    return str(shutil.copytree(source, folder / "bare", ignore=left_out))


def assert_true(reference, model, files, group):
    for rollout in group.rollouts:
        assert rollout.finish_reason == "length", rollout.error
        expected = reference.logprobs(model, files, group.prompt_token_ids, rollout.token_ids)
        offsets = rollout.logprob_offsets or [0] * len(expected)  # They undo the bias.
        assert gap(np.add(rollout.logprobs, offsets), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *on("torch", *families.VISION_TEMPLATES),
        *on("mlx", "qwen3_vl", "qwen3_5", "qwen3_5_moe"),
        *on("vllm", "qwen3_vl"),
    ],
)
def test_images_are_seen_as_transformers_sees_them(family, tmp_path, backend, name):
    need(*["mlx_vlm"] * (backend == "mlx"))
    model, reference = family(name), GridReference(family(name).source)
    pool = Pool(Engine(model.source, backend, max_sequences=8, context=256, **OPTIONS[backend]))
    with contextlib.closing(pool.backend):
        adapter = model.new_adapter(1, towers=pool.capabilities.adapts_towers)
        version = pool.load(adapter)

        # In one batch: the same tokens for other pixels, and the same pixels under other weights.
        cases = [([WIDE, TALL], version), ([OTHER_WIDE, TALL], version), ([WIDE, TALL], 0)]
        prompts = [Prompt(chat(*urls(*files)), version=own) for files, own in cases]
        *groups, text = pool.generate([*prompts, Prompt("Hi", version=version)], n=2, **SAMPLING)
        for (files, own), group in zip(cases, groups, strict=True):
            assert group.prompt_token_ids == reference.prompt(files)
            assert_true(reference, adapter if own else model.base, files, group)
        assert_ratio_is_1(adapter, [groups[0], text, groups[1]])

        first = groups[0]
        [continued] = pool.continue_rollouts([interrupted(first, 2)], version=version)
        assert_true(reference, adapter, [WIDE, TALL], continued)

        # Scores from before the images, of tokens that include them.
        sequence = first.prompt_token_ids + first.rollouts[0].token_ids
        [score] = pool.score([sequence], start=2, version=version, images=urls(WIDE, TALL))
        expected = reference.logprobs(adapter, [WIDE, TALL], sequence[:2], sequence[2:])
        assert gap(score.logprobs, expected) < TOLERANCE

        # A later turn shows one more image.
        files, cached = [WIDE, TALL, OTHER_WIDE], pool.backend.stats()["cached_tokens"]
        later = [*sequence, VISION_START, *[IMAGE] * 10, VISION_END]
        [turn] = pool.generate([later], version=version, images=urls(*files), **SAMPLING)
        assert_true(reference, adapter, files, turn)
        if backend == "torch":
            assert pool.backend.stats()["cached_tokens"] - cached > len(sequence) - 16

        # An image token that an earlier turn sampled is text, even before an image.
        strayed = [*ids(3), IMAGE, *first.prompt_token_ids]
        options = {"version": version, "images": urls(WIDE, TALL), **SAMPLING}
        assert_ratio_is_1(adapter, pool.generate([strayed], **options))

        # Features that the earlier weights made are not used again.
        model.retrained(1).save_pretrained(tmp_path)
        pool.backend.load_weights(tmp_path)
        [group] = pool.generate([chat(*urls(WIDE))], **SAMPLING)
        assert_true(reference, model.retrained(1), [WIDE], group)


@pytest.mark.extended
def test_vllm_sees_a_hybrids_images_in_bfloat16(tmp_path):
    """Its kernels for the CPU have no other type, and no smaller heads."""
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "initializer_range": 0.05}
    model = families.build(tmp_path, "qwen3_5", **sizes)
    pool = Pool(Engine(model.source, "vllm", 8, 256, "bfloat16", **SMALL_VLLM))
    with contextlib.closing(pool.backend):
        [group] = pool.generate([chat(*urls(TALL, WIDE))], n=8, **SAMPLING)
    batch = to_tensors([group])

    @torch.no_grad()
    def mean_gap(**changes):
        logits = model.base(**batch.model_inputs | changes).logits
        return batch.log_ratio(logits)[batch.mask].abs().mean()

    flat = torch.arange(batch.input_ids.shape[1]).expand_as(batch.input_ids)
    upside_down = batch.model_inputs["pixel_values"].flip(0)
    assert 3 * mean_gap() < min(mean_gap(position_ids=flat), mean_gap(pixel_values=upside_down))


def test_two_adapters_on_the_encoder_do_not_share_features(family):
    model = family("qwen3_vl")
    pool, reference = Pool(Engine(model.source, context=256)), GridReference(model.source)
    only = {"towers": True, "target_modules": r".*visual.*(qkv|linear_fc\d)"}
    both = [model.new_adapter(seed, **only) for seed in (1, 2)]
    prompts = [Prompt(chat(*urls(WIDE)), version=pool.load(adapter)) for adapter in both]
    for adapter, group in zip(both, pool.generate(prompts, **SAMPLING), strict=True):
        assert_true(reference, adapter, [WIDE], group)
        with pytest.raises(AssertionError):
            assert_true(reference, model.base, [WIDE], group)


@pytest.mark.parametrize("backend", ["vllm", "mlx"])
def test_other_backends_refuse_an_adapter_only_if_it_changes_the_encoder(family, backend):
    model = family("qwen3_vl")
    checker = LoraChecker(describe(model.source, model.source, None, None))

    def refusal(towers):
        config, buffer = adapters.export(model.new_adapter(1, towers=towers))
        adapter = from_buffer(to_buffer(checker.check(config, tensors.unpack(buffer)[0])[1]))
        return BACKENDS[backend]().capabilities("processed", 0).adapter_refusal(adapter)

    assert refusal(towers=False) is None
    assert "no LoRA in the encoder of images" in refusal(towers=True)


def test_a_trainer_that_shares_the_weights_may_change_the_encoder(family, tmp_path):
    model = family("qwen3_vl")
    pool = Pool(Engine(model.source, context=256, sharing="announced"))
    pool.generate([chat(*urls(WIDE))], **SAMPLING)
    model.retrained(1).save_pretrained(tmp_path)
    pool.backend.load_weights(tmp_path)  # It writes over the same tensors.
    [group] = pool.generate([chat(*urls(WIDE))], **SAMPLING)
    assert_true(GridReference(model.source), model.retrained(1), [WIDE], group)


def test_any_part_of_a_sequence_has_the_positions_that_transformers_gives(family):
    spans = [ImageSpan(2, 8, (2, 3)), ImageSpan(10, 11, (1, 1)), ImageSpan(13, 21, (4, 2))]
    kinds = torch.tensor([[any(s.start <= at < s.end for s in spans) for at in range(24)]]).long()
    grids = torch.tensor([[1, 2 * span.grid[0], 2 * span.grid[1]] for span in spans])
    expected = family("qwen3_vl").base.model.get_rope_index(kinds, kinds, grids)[0][:, 0].numpy()
    for start in range(24):
        for end in range(start + 1, 25):
            assert np.array_equal(rotary_positions(spans, start, end), expected[:, start:end])


@pytest.mark.parametrize("options", [{}, {"max_pixels": 10_000}, {"max_pixels": 1024}])
def test_the_tokens_fit_the_pixels_at_any_size(family, options):
    source = family("qwen3_5").source
    processor = vision.processor(
        replace(describe(source, source, None, None), image_options=options)
    )
    for size in [(1, 1), (33, 47), (700, 500), (20, 3000)]:
        file = noise(0, *size)
        rows, columns = processor.spell(Image.open(io.BytesIO(file))).grid
        assert pixels(processor.settings, file)["image_grid_thw"].tolist() == [
            [1, 2 * rows, 2 * columns]
        ]
    rows, columns = processor.spell(Image.new("RGB", (700, 700))).grid
    assert rows * columns == options.get("max_pixels", 65_536) // 1024


@pytest.fixture(scope="module")
def seeing_graph(family):
    config = {"max_model_len": 512, "images": {"max_pixels": 128 * 128}}
    with memory.deploy(model=family("qwen3_5").source, **config) as graph:
        yield graph


@pytest.fixture(scope="module")
def seeing(seeing_graph):
    return seeing_graph.client


@pytest.fixture(scope="module")
def trained(seeing, family):
    seeing.publish(adapter := family("qwen3_5").new_adapter(1, towers=True))
    return adapter


def test_a_trainer_recomputes_a_session_that_shows_an_image_in_each_turn(seeing, trained, family):
    options = {"session": "screens", "max_tokens": 3, "ignore_eos": True}
    tokens, shown = [], []
    for file in (WIDE, TALL, OTHER_WIDE):
        shown += urls(file)
        tokens += seeing.tokenize(chat(shown[-1]))
        [group] = seeing.generate([tokens], images=shown, logit_bias={IMAGE: -100}, **options)
        tokens += group.rollouts[0].token_ids
    [trajectory] = seeing.trajectory("screens")
    assert (trajectory.images, sum(trajectory.mask)) == (shown, 9)
    assert [span.grid for span in trajectory.image_layout.spans] == [(2, 5), (12, 1), (2, 5)]
    groups = seeing.generate(["Only text.", chat(*urls(TALL))], n=2, **SAMPLING)
    assert_true(
        GridReference(family("qwen3_5").source, max_pixels=128 * 128), trained, [TALL], groups[1]
    )

    batch = to_tensors([trajectory, *groups])
    ratios = batch.log_ratio(trained(**batch.model_inputs).logits)
    assert ratios.abs().max() < TOLERANCE
    ratios.sum().backward()
    tower = [p for name, p in trained.named_parameters() if ".visual." in name and p.requires_grad]
    assert tower and all(parameter.grad.any() for parameter in tower)
    for part in (batch[-1:], batch[[0, -3]], batch[[-3]]):
        assert part.log_ratio(part.forward(trained).logits).abs().max() < TOLERANCE


def test_a_chat_keeps_its_images_when_the_router_dies(seeing_graph, seeing, trained):
    messages = []
    for file in (WIDE, TALL):
        messages += chat(*urls(file))
        [group] = seeing.generate([messages], session="chat", regex="[a-z]{4}")
        messages.append({"role": "assistant", "content": group.rollouts[0].text})
    seeing_graph.kill("router")
    assert seeing.trajectory("chat")[-1].images == urls(WIDE, TALL)
    assert_ratio_is_1(trained, seeing.trajectory("chat"))


def test_a_sampled_image_token_is_text_to_both_sides(seeing, trained):
    groups = seeing.generate([chat(*urls(WIDE)), "Hi"], max_tokens=3, logit_bias={IMAGE: 30})
    assert all(group.rollouts[0].token_ids == [IMAGE] * 3 for group in groups)
    assert_ratio_is_1(trained, groups)


def test_bad_images_are_refused_by_name(seeing):
    shown = seeing.tokenize(chat(*urls(WIDE)))
    for prompt, files, named in [
        (chat(*urls(noise(0, 1, 300))), [], r"images\[0\]: absolute aspect ratio"),
        (shown, [], "the tokens of an image that images lacks"),
        (shown, [TALL], r"the tokens of images\[0\] are not there"),
        ("Look.", [WIDE], "image_pad.* 0 times, for 1 images"),
    ]:
        with pytest.raises(InvalidRequest, match=named):
            seeing.generate([prompt], images=urls(*files) or None)


def test_a_checkpoint_that_is_served_as_text_refuses_images_by_name(family, tmp_path):
    for source, named in [
        (family("gemma3").source, "takes only text: it is a gemma3, and images need .*qwen3_5"),
        (
            without_processor(family("qwen3_vl").source, tmp_path),
            "without its image processor",
        ),
    ]:
        pool = Pool(Engine(source, context=64))
        assert pool.one(ids(5), max_tokens=1).token_ids
        with pytest.raises(InvalidRequest, match=named):
            pool.generate([chat(*urls(WIDE))])
        with pytest.raises(InvalidRequest, match=named):
            pool.score([ids(5)], images=urls(WIDE))


@pytest.mark.parametrize("backend", each("torch", "mlx"))
def test_a_pool_whose_own_copy_takes_no_images_never_ignores_them(family, tmp_path, backend):
    source = family("qwen3_vl").source
    engine = Engine(without_processor(source, tmp_path), backend, context=256)
    engine.info = describe(source, source, None, 256)  # the graph's
    pool = Pool(engine)
    assert "checkpoint takes only text" in pool.one(chat(*urls(WIDE))).error
    assert pool.one("Hi", max_tokens=1).token_ids


def test_the_sizes_of_another_family_are_refused(family):
    source = family("qwen3_5").source
    info = replace(describe(source, source, None, None), image_options={"size": {}})
    with pytest.raises(SetupError, match="set by max_pixels only"):
        vision.processor(info)
