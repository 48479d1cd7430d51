"""Tool calls under the chat templates of real models, all that TRL ships."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from deployments.replies import formats
from deployments.router.admission.chat_template import ChatTemplate
from rollgraph import InvalidRequest
from rollgraph.protocol.options import Options
from tests.support import calls, models
from tests.support.calls import ARGUMENTS, SCHEMA
from weights.model.describe import describe

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
# TRL's own variants, named `_training`, differ only in what they mark for a loss.
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if "tool" in p.read_text())
NAMES = [name for name in NAMES if not name.endswith("_training")]
# The first start that fits a template's name says which format it has.
EXPECTED = {
    ("inkling", "muse"): None,
    ("deepseekv3_v5", "deepseekv3_v6"): "deepseek_v31",
    ("deepseekv3", "deepseek_r1"): "deepseek_v3",
    ("deepseekv4_1",): "deepseek_v41",
    ("gemma4", "diffusion_gemma"): "gemma4",
    ("glm4moe", "laguna_v2"): "glm45",
    ("glm", "laguna_v"): "glm47",
    ("laguna",): "glm45",
    ("gptoss",): "gpt_oss",
    ("lfm2",): "lfm2",
    ("llama3",): "llama",
    ("mistral_large", "mistral_medium"): "mistral",
    ("olmo3",): "olmo3",
    ("qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "nemotron"): "qwen_tags",
    ("",): "qwen",
}

TOOL = {"name": "run", "description": "Runs code.", "parameters": SCHEMA}
WITH_TOOLS = Options(tools=[{"type": "function", "function": TOOL}])
ASK = {"role": "user", "content": "QUESTION"}
CALL = {"id": "call_1", "function": {"name": "run", "arguments": json.dumps(ARGUMENTS)}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "RESULT"}


def asking(count=1, **fields):
    return {"role": "assistant", "content": None, "tool_calls": [CALL] * count, **fields}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    source = models.build(
        tmp_path_factory.mktemp("bytes"), "llama", 0, calls.tokenizer(), vocab_size=320
    )
    model = describe("bytes", source, None, None)
    return lambda name: ChatTemplate(
        model, None, name if "{" in name else models.chat_template(name), {}
    )


@pytest.mark.parametrize("name", [*NAMES, "gemma3", "llama3", "phi3", "smollm2"])
def test_a_call_comes_back_or_tools_are_refused(template, name):
    chat = template(name)
    format = chat.reply_style.tool_format
    assert format == next(own for starts, own in EXPECTED.items() if name.startswith(starts))
    history = chat.render([ASK, asking(), RESULT], WITH_TOOLS)
    assert ("Runs code." in history, "RESULT" in history) == (True, True)
    if format is None:
        with pytest.raises(InvalidRequest, match=r"^tools: .* tool_format"):
            formats.choose("auto", format)
        return
    said = history.partition("QUESTION")[2]
    if format == "llama":  # its call is the whole reply, with no markers to find it by
        said = said.partition("<|end_header_id|>")[2].partition("<|eot_id|>")[0]
    if format == "mistral":
        said = said.partition("<|im_end|>")[0]
    assert calls.read([said], format)[2] == [("run", ARGUMENTS)]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "deepseekv3_v5", "lfm2"])
def test_no_part_of_a_history_leaves_the_prompt(template, name):
    turn = [asking(2, content="PREAMBLE"), RESULT, RESULT]
    text = template(name).render([ASK, *turn], WITH_TOOLS)
    assert [text.count(word) for word in ("PREAMBLE", "90210", "RESULT")] == [1, 2, 2]


def test_results_become_one_turn_where_roles_must_alternate(template):
    text = template("gemma3").render([ASK, asking(2), RESULT, RESULT], WITH_TOOLS)
    assert (text.count("<start_of_turn>user"), text.count("<tool_response>\nRESULT\n")) == (2, 2)


def test_gpt_oss_keeps_its_reasoning_and_refuses_calls_that_it_would_drop(template):
    chat = template("gptoss")
    text = chat.render([ASK, asking(reasoning_content="WHY"), RESULT], WITH_TOOLS)
    assert "<|channel|>analysis<|message|>WHY" in text
    with pytest.raises(InvalidRequest, match="one call"):
        chat.render([ASK, asking(2), RESULT, RESULT], WITH_TOOLS)


@pytest.mark.parametrize(
    "calls",
    ["", "{% for c in m.tool_calls %}CALL {{ c.function.name }}{% endfor %}"],
    ids=["unwritten", "unknown"],
)
def test_a_template_with_tools_of_its_own_is_not_taken_for_qwens(template, calls):
    jinja = f"{{{{ tools }}}}{{% for m in messages %}}{{{{ m.content }}}}{calls}{{% endfor %}}"
    assert template(jinja).reply_style.tool_format is None


def test_mistrals_older_templates_get_ids_that_they_take(template):
    chat = template(
        "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
        "[TOOL_CALLS] [{{ dict(c.function, id=c.id) | tojson }}]{% endfor %}</s>{% endfor %}"
    )
    assert chat.reply_style.tool_format == "mistral_list"
    text = chat.render([ASK, asking(), RESULT], WITH_TOOLS)
    assert f'"id": "{text.partition("RESULT")[2][:9]}"' in text
