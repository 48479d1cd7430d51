"""How a prompt finds its place in a session, under real models' templates."""

import functools
import json
import random

import pytest

import rollgraph
from deployments.replies.formats import FORMATS
from deployments.replies.readers import ToolCall
from rollgraph.protocol.options import Options
from tests.support.episodes import ENDS, Episode, Model

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "number", "description": "A"}, "on": {"type": "boolean"}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name":"f","arguments":{"on":true,"a":1.0}}\n</tool_call>'
THOUGHT = "<think>\nWhy?\n</think>\n\n"


def user(content="Hi"):
    return {"role": "user", "content": content}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments='{"on": true, "a": 1.0}', name="f", id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content="Done", id="abcdefghi"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def standing(reply):
    return reply.turn.status, reply.turn.reason


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def build(name, kind="bytes", **config):
        return Model(tmp_path_factory.mktemp(name), name, kind, **config)

    return build


@pytest.mark.parametrize(
    ("name", "kind"),
    # Sentencepiece would read the low blocks in DeepSeek's markers as spaces.
    [(name, "bytes") for name in ENDS]
    + [(n, "sentencepiece") for n in ENDS if "deepseek" not in n],
)
def test_a_trajectory_has_exactly_the_ids_that_the_model_saw_and_sampled(model, name, kind):
    model = model(name, kind)
    words = [id for id in range(len(model.tokenizer)) if id not in model.ends]
    format = FORMATS[model.prompts.reply_style.tool_format]
    for seed in range(6):
        rng = random.Random(f"{name} {kind} {seed}")
        episode = Episode(model, tools=TOOLS, keep_reasoning=True, skip_special_tokens=seed % 2)
        messages = [{"role": "system", "content": "Be brief."}] * rng.randrange(2) + [user()]
        tokens, logprobs, parent = [], {}, None
        for number in range(rng.randint(2, 12)):
            word = f"new {number} é漢"
            if rng.random() < 0.4:
                arguments = {"a": number, "on": rng.random() < 0.5}
                text = format.write([ToolCall("f", arguments)]).removesuffix(ENDS[name][-1])
                reply = episode.turn(messages, model.ids(text, -1), skip_special_tokens=False)
                back = [said(None, tool_calls=[call(json.dumps(arguments))]), result(word)]
            else:  # Any ids at all: stray bytes, markers, and a turn that is cut short.
                ids = rng.choices(words, k=rng.randint(1, 30)) + model.ends[: rng.randrange(2)]
                reply = episode.turn(messages, ids)
                back = [said(reply.text), user(word)]
            assert reply.prompt[: len(tokens)] == tokens
            assert (reply.turn.parent, reply.turn.reason) == (parent, None)
            if tokens:
                spelled = model.vocabulary.spell(reply.prompt[len(tokens) :])
                assert spelled == reply.new_text
                assert (
                    reply.new_text.count(f"new {number - 1} ") == reply.new_text.count("new ") == 1
                )
            logprobs |= dict(enumerate(reply.logprobs, len(reply.prompt)))
            tokens, parent = reply.prompt + reply.token_ids, reply.turn.id
            messages = messages + back
            if rng.random() < 0.2:
                episode.restart()
        [trajectory] = episode.trajectories()
        assert trajectory.token_ids == tokens
        assert trajectory.mask == [place in logprobs for place in range(len(tokens))]
        assert trajectory.logprobs == [logprobs.get(place, 0) for place in range(len(tokens))]
        assert [p for turn in trajectory.turns for p in range(turn.start, turn.end)] == [*logprobs]


@pytest.mark.parametrize("ending", ["cut", "answer", "call"])
@pytest.mark.parametrize("name", ENDS)
def test_what_follows_a_reply_is_what_the_template_writes(model, name, ending):
    model = model(name)
    episode = Episode(model, tools=TOOLS, skip_special_tokens=False)
    messages, end = [user()], {"cut": None, "answer": 0, "call": -1}[ending]
    text, back = "Yes", [said("Yes"), user("Next")]
    if ending == "call":
        text = FORMATS[model.prompts.reply_style.tool_format].write([ToolCall("f", {"a": 1})])
        text = text.removesuffix(ENDS[name][-1])
        back = [said(None, tool_calls=[call({"a": 1})]), result()]
    for _ in range(3):
        reply = episode.turn(messages, model.ids(text, end))
        messages = messages + back
    whole = model.prompts.render(messages[:-2], Options(tools=TOOLS))
    closer = "" if end is None else ENDS[name][end]
    # These two models end a turn with another token than the one that their templates write.
    closer = {"<|return|>": "<|end|>", "<|eom_id|>": "<|eot_id|>"}.get(closer, closer)
    assert standing(reply) == ("continued", None)
    assert whole.endswith(text + closer + reply.new_text)


@pytest.mark.parametrize(
    "message",
    [
        said(None, tool_calls=[call()], reasoning_content="Why?"),
        said("", tool_calls=[call('{"a":1,"on":true}', id="other")], reasoning="\nWhy?\n"),
        said([], tool_calls=[{"function": {"name": "f", "arguments": {"a": 1, "on": True}}}]),
        {"role": "assistant", "tool_calls": [call()], "refusal": None, "annotations": []},
        said([{"type": "text", "text": THOUGHT}], tool_calls=[call()]),
        said(THOUGHT + CALL, tool_calls=[]),
        said(CALL),
    ],
)
def test_a_reply_is_known_however_it_is_spelled(model, message):
    episode = Episode(model("qwen3"), tools=TOOLS)
    first = episode.turn([user()], THOUGHT + CALL)
    second = episode.turn([user([{"type": "text", "text": "Hi"}]), message, result()], CALL)
    # By the third turn the client has changed its mind about the first.
    plain = said(None, tool_calls=[call(id="third")])
    third = episode.turn([user(), plain, result(id="third"), plain, result()], "So")
    assert second.prompt[: first.turn.end] == first.prompt + first.token_ids
    assert [standing(second), standing(third)] == [("continued", None)] * 2
    assert len(episode.trajectories()) == 1


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        (said("Well", tool_calls=[call('{"on": true, "a": 2}')]), '"a": 2'),
        (said("Well", tool_calls=[call('{"on": 1, "a": 1}')]), '"on": 1'),
        (said("Well", tool_calls=[call(name="g")]), '"name": "g"'),
        (said("Well", tool_calls=[call(), call()]), "</tool_call>\n<tool_call>"),
        (said("Well", tool_calls=[call()], reasoning_content="Other"), "Other"),
        (said("We ll", tool_calls=[call()]), "We ll"),
        (said("Well"), "Well<|im_end|>"),
        (said(""), "assistant\n<|im_end|>"),
    ],
)
def test_an_edit_forks_and_the_turns_before_it_keep_their_ids(model, edit, shown):
    episode = Episode(model("qwen3"), tools=TOOLS)
    first = episode.turn([user()], CALL)
    messages = [user(), said(None, tool_calls=[call()]), result()]
    episode.turn(messages, "Well\n" + CALL)
    third = episode.turn([*messages, edit, result()], "So")
    assert (*standing(third), third.turn.parent) == ("forked", "edited", first.turn.id)
    assert third.prompt[: first.turn.end] == first.prompt + first.token_ids
    assert shown in third.new_text
    assert [len(one.turns) for one in episode.trajectories()] == [2, 2]


def test_an_edit_of_an_old_message_is_seen_after_turns_that_agreed(model):
    episode, messages = Episode(model("qwen2_5")), [user()]
    for _ in range(3):
        episode.turn(messages, "Yes")
        messages += [said("Yes"), user()]
    reply = episode.turn([user("Ho"), *messages[1:]], "Yes")
    assert (*standing(reply), reply.turn.parent) == ("forked", "edited", None)
    assert "Ho" in reply.new_text


def test_true_in_tags_and_an_empty_thought_are_no_edits(model):
    tags = (
        "<tool_call>\n<function=f>\n<parameter=on>\ntrue\n</parameter>\n</function>\n</tool_call>"
    )
    for name, text in (
        ("qwen3_5_think", tags),
        ("qwen3", '<tool_call>{"name":"f","arguments":{"on":true}}</tool_call>'),
    ):
        episode = Episode(model(name), tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
        episode.turn(messages := [user()], text)
        episode.turn(
            messages := [*messages, said("", tool_calls=[call({"on": True})]), result()], "On"
        )
        episode.turn([*messages, said("On"), user()], "Yes")
        assert [len(one.turns) for one in episode.trajectories()] == [3]


THINKERS = {
    "qwen3": (THOUGHT, ""),
    "qwen3_5_think": ("Why?\n</think>\n\n", "\n</think>\n\n"),
    "glm4moe": ("\n<think>Why?</think>\n", ""),
    "gemma4": ("<|channel>thought\nWhy?\n<channel|>", ""),
    "gptoss": ("<|channel|>analysis<|message|>Why?<|end|><|start|>assistant", ""),
}


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_stays_for_as_long_as_the_template_keeps_it(model, name, keeps):
    model, (thought, no_thought) = model(name), THINKERS[name]
    episode = Episode(model, tools=TOOLS, skip_special_tokens=False)
    text = FORMATS[model.prompts.reply_style.tool_format].write([ToolCall("f", {})])
    ids = model.ids(thought + text.removesuffix(ENDS[name][-1]), -1)
    episode.turn([user()], ids, keep_reasoning=keeps)
    messages = [user(), said(None, tool_calls=[call("{}")]), result()]  # It drops the reasoning.
    second = episode.turn(messages, no_thought + "Yes")
    messages += [said("Yes"), user("Next")]
    third = episode.turn(messages, no_thought + "Yes")
    fourth = episode.turn([*messages, said("Yes"), user("Last")], "No")
    shown = ["Why?" in model.vocabulary.text(one.prompt) for one in (second, third)]
    assert shown == [True, keeps]
    assert standing(third) == (("continued", None) if keeps else ("forked", "reasoning_dropped"))
    assert (third.turn.parent, standing(fourth)) == (second.turn.id, ("continued", None))
    assert [len(one.turns) for one in episode.trajectories()] == ([4] if keeps else [2, 2])


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("qwen3", {}, "reasoning_dropped"),
        ("deepseekv3_v5", {}, "reasoning_dropped"),
        ("qwen3", {"keep_reasoning": True}, None),
        ("qwen2_5", {}, None),
    ],
)
def test_reasoning_in_the_content_goes_only_if_the_template_drops_it(model, name, config, reason):
    episode = Episode(model(name, **config))
    first = episode.turn([user()], "Plain")
    messages = [user(), said("Plain"), user()]
    episode.turn(messages, THOUGHT + "Yes")
    third = episode.turn([*messages, said(THOUGHT + "Yes"), user()], "No")
    assert third.turn.reason == reason
    assert ("Why?" in episode.model.vocabulary.text(third.prompt)) == (reason is None)
    assert third.prompt[: first.turn.end] == first.prompt + first.token_ids


@pytest.mark.parametrize(
    ("name", "new", "options", "reason"),
    [
        ("qwen3", [], {"tools": TOOLS}, "tools_changed"),
        ("gptoss", [], {"chat_template_kwargs": {"reasoning_effort": "low"}}, "tools_changed"),
        ("qwen3", [], {"policy": "other"}, "policy_changed"),
        ("deepseekv3_v5", [{"role": "system", "content": "It moves up."}], {}, "template"),
    ],
)
def test_a_prompt_whose_start_changes_is_made_anew(model, name, new, options, reason):
    episode = Episode(model(name))
    first = episode.turn([user()], "Yes")
    messages = [user(), said("Yes"), *new, user()]
    second = episode.turn(messages, "No", **options)
    assert (*standing(second), second.turn.parent) == ("forked", reason, first.turn.id)
    options = Options(**options)
    assert second.prompt == episode.model.prompts.encode(messages, options)


def test_a_last_turn_without_the_tools_says_so_and_spoils_no_other(model):
    episode = Episode(model("qwen3"))
    episode.turn([user()], CALL, tools=TOOLS)
    messages = [user(), said(None, tool_calls=[call()]), result()]
    assert standing(episode.turn(messages, "Yes")) == ("forked", "tools_changed")
    assert len(episode.turn(messages, "No", tools=TOOLS).new_text) < 100


def test_a_bad_new_message_is_named_by_its_place_in_the_whole_chat(model):
    episode, messages = Episode(model("qwen3")), [user()]
    for _ in range(2):
        episode.turn(messages, "Yes")
        messages += [said("Yes"), user()]
    with pytest.raises(rollgraph.InvalidRequest, match=r"messages\[5\] has no role"):
        episode.turn([*messages, {"content": "?"}], "No")


def test_a_retry_takes_the_place_of_a_reply_that_nobody_went_on_from(model):
    episode = Episode(model("qwen3"))
    first = episode.turn([user()], "One")
    messages = [user(), said("One"), user()]
    lost, kept = episode.turn(messages, "Lost"), episode.turn(messages, "Kept")
    assert (kept.turn.status, kept.turn.parent) == ("retried", first.turn.id)
    assert episode.turn([user()], "One").turn == first.turn  # as under a seed
    episode.restart()
    assert [one.turns for one in episode.trajectories()] == [[first.turn, kept.turn]]

    third = episode.turn([*messages, said("Lost"), user()], "Found")
    assert [one.turns[1:] for one in episode.trajectories()] == [
        [kept.turn],
        [lost.turn, third.turn],
    ]


def test_a_batch_counts_each_sampled_token_once(model):
    episode = Episode(model("qwen3"))
    replies = [episode.turn([user()], "One")]
    replies += [episode.turn([user(), said("One"), user(way)], way) for way in ("a", "bb", "ccc")]
    assert [standing(one) for one in replies[1:3]] == [("continued", None), ("forked", "branch")]
    trajectories = episode.trajectories()
    trajectories[0].finish_reason = "error"  # The next row must have the shared turn.
    batch = rollgraph.to_tensors(trajectories)
    assert batch.mask.sum(1).tolist() == [0, 4 + 3, 4]
    expected = [logprob for one in (replies[0], *replies[2:]) for logprob in one.logprobs]
    assert batch.logprobs[batch.mask].tolist() == pytest.approx(expected)


def test_a_reply_that_the_caller_began_or_prolonged_is_one_message(model):
    model, more = model("qwen2_5"), {"chat_template_kwargs": {"continue_final_message": True}}
    episode = Episode(model)
    first = episode.turn([user(), said("It is")], model.ids(" bl", None), **more)
    second = episode.turn([user(), said("It is bl")], "ue", **more)
    third = episode.turn([user(), said("It is blue"), user()], "Yes")
    assert second.prompt == first.prompt + first.token_ids
    assert [one.turns for one in episode.trajectories()] == [[first.turn, second.turn, third.turn]]


def test_messages_text_and_ids_go_on_from_each_other(model):
    model = model("qwen2_5")
    episode = Episode(model)
    first = episode.turn(model.prompts.encode([user()], Options()), "A")
    second = episode.turn([user(), said("A"), user()], "B")
    third = episode.turn(model.vocabulary.text(second.prompt + second.token_ids) + "more", "C")
    fourth = episode.turn([*third.prompt, *third.token_ids, 7], "D")
    turns = [one.turn for one in (first, second, third, fourth)]
    assert [one.turns for one in episode.trajectories()] == [turns]
    assert standing(episode.turn([*third.prompt, 7, 7], "E")) == ("forked", "edited")
