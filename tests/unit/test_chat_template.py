"""Tools and variables reach the model, or are refused by name."""

import pytest

from deployments.router.admission.chat_template import ChatTemplate
from rollgraph import InvalidRequest
from rollgraph.protocol.options import Options
from tests.support import models, sentencepiece
from weights.model.describe import describe
from weights.model.info import SetupError

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums 東."}}]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    tokenizer = sentencepiece.llama()  # it loads quickly
    source = models.build(tmp_path_factory.mktemp("llama"), "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(source)
    model = describe("llama", source, None, None)

    def load(name, **defaults):
        jinja = name if "{" in name else models.chat_template(name)
        return ChatTemplate(model, None, jinja, defaults)

    return load


@pytest.mark.parametrize("name", ["gemma", "phi3", "llama3", "deepseekv3", "qwen3", "llama3_1"])
def test_the_model_sees_the_tools_once(template, name):
    assert template(name).render(CHAT, Options(tools=TOOLS)).count("Sums 東.") == 1


def test_tools_that_cannot_be_shown_are_refused(template):
    with pytest.raises(InvalidRequest, match=r"^tools"):
        template("{{ messages[-1].content }}").render(CHAT * 2, Options(tools=TOOLS))


def test_a_variable_that_the_template_does_not_use_is_refused(template):
    message = "'enable_thinkng'; did you mean 'enable_thinking'"
    with pytest.raises(InvalidRequest, match=message):
        template("qwen3").render(CHAT, Options(chat_template_kwargs={"enable_thinkng": False}))
    with pytest.raises(SetupError, match=message):
        template("qwen3", enable_thinkng=False)


def test_its_own_variables_pass_and_so_do_those_sent_by_habit(template):
    variables = {"date_string": "1 May", "enable_thinking": False, "reasoning_effort": "low"}
    assert "1 May" in template("llama3_1").render(CHAT, Options(chat_template_kwargs=variables))
