"""Each family's real template, from an `openai` client through an engine and back.

The model is random, and says what a constraint makes it say.
"""

import json

import openai
import pytest

from deployments.replies.formats import FORMATS
from deployments.replies.readers import ToolCall
from deployments.replies.thoughts import THOUGHTS
from deployments.vocabulary import Vocabulary
from tests.support import calls, memory, models

ASK = [{"role": "user", "content": "Weather?"}]
PROPERTIES = {"days": {"type": "integer", "enum": [2]}, "zip": {"enum": ["90210"]}}
SCHEMA = {"properties": PROPERTIES, "required": ["days", "zip"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "", "parameters": SCHEMA}}]
CALL = ToolCall("sky", {"days": 2, "zip": "90210"})
FAMILIES = {
    "qwen3_5_think": "qwen_tags",
    "gptoss": "gpt_oss",
    "gemma4_v5": "gemma4",
    "glm4_7": "glm47",
    "mistral_medium_3_5": "mistral",
    "olmo3_instruct": "olmo3",
    "lfm2": "lfm2",
    "deepseekv4_1_flash": "deepseek_v41",
}


@pytest.fixture(scope="module")
def tokenizer():
    return calls.tokenizer()


@pytest.fixture(scope="module")
def source(tmp_path_factory, tokenizer):
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    shape["eos_token_id"] = [models.EOS, tokenizer.convert_tokens_to_ids("<|call|>")]
    return models.build(tmp_path_factory.mktemp("markers"), "llama", 0, tokenizer, **shape)


@pytest.fixture
def ask(source, template):
    """A choice, after checking that a stream of the same request adds up to it."""

    def summary(choice):
        message = choice.message
        made = [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []
        ]
        return getattr(message, "reasoning_content", ""), message.content or "", made

    def ask(extra=None, **fields):
        fields = {"model": "default", "messages": ASK, "seed": 0, "max_tokens": 500, **fields}
        fields["extra_body"] = {"return_token_ids": True, **(extra or {})}
        [choice] = api.chat.completions.create(**fields).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        assert summary(state.current_completion_snapshot.choices[0]) == summary(choice)
        return choice, summary(choice)

    with memory.deploy(model=source, chat_template=models.chat_template(template)) as graph:
        graph.wait_for_replicas(1)
        with openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none", max_retries=0) as api:
            yield ask


def saying(tokenizer, text):
    ids = Vocabulary(tokenizer.backend_tokenizer).encode(text.removesuffix("<|call|>"))
    return {"grammar": "start: " + " ".join(f"<[{token}]>" for token in ids)}


@pytest.mark.parametrize("template", FAMILIES)
def test_a_call_is_forced_read_and_sent_back(ask, tokenizer, template):
    format = FORMATS[name := FAMILIES[template]]
    choice, parts = ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert (parts, choice.finish_reason) == (("", "", [CALL]), "tool_calls")
    sampled = tokenizer.decode(choice.token_ids[:-1]).replace("'", '"') + "<|call|>"
    own = format.sampled_call and '<|constrain|>json<|message|>{"days": 2'
    assert format.write([CALL]) in sampled or own in sampled

    thought = THOUGHTS.get(name, THOUGHTS["think"])
    draft = f"Try {format.write([ToolCall('erase', {})]).removesuffix('<|call|>')}? No."
    said = thought.opening + draft + thought.closing + thought.after + format.write([CALL])
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "rain"}
    history = [*ASK, choice.message.model_dump(), result]
    _, (reasoning, content, made) = ask(saying(tokenizer, said), messages=history, tools=TOOLS)
    apart = (draft, "") if name in THOUGHTS else ("", f"<think>{draft}</think>")
    assert (reasoning, content, made) == (*apart, [CALL])


@pytest.mark.parametrize("template", ["gptoss"])
def test_channels_are_set_apart_without_being_asked(ask, tokenizer):
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>No"
    assert ask(said := saying(tokenizer, text))[1] == ("Hm", "No", [])
    assert ask(said | {"skip_special_tokens": False})[1] == ("", text, [])
    choice, parts = ask({"choice": ["Yes"]})
    assert parts == ("", "Yes", [])
    assert tokenizer.decode(choice.token_ids[:-1]) == "<|channel|>final<|message|>Yes"


@pytest.mark.parametrize("template", ["qwen3_instruct_2507_v2"])
def test_auto_takes_for_reasoning_only_what_is_marked_so(ask, tokenizer):
    auto = {"reasoning_content": "auto"}
    assert ask(auto | saying(tokenizer, "No"))[1] == ("", "No", [])
    assert ask(auto | saying(tokenizer, "<think>Hm</think>No"))[1] == ("Hm", "No", [])


@pytest.mark.parametrize("template", ["inkling"])
def test_an_unknown_format_refuses_tools_unless_one_is_named(ask):
    with pytest.raises(openai.BadRequestError, match="tool_format") as refusal:
        ask(tools=TOOLS)
    assert refusal.value.param == "tools"
    named = {"type": "function", "function": {"name": "sky"}}
    assert ask({"tool_format": "qwen"}, tools=TOOLS, tool_choice=named)[1] == ("", "", [CALL])
