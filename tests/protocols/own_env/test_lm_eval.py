"""lm-eval, which has no tokenizer of its own here and so asks the graph for one."""

from urllib.parse import urlsplit

import datasets
import lm_eval
import torch
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from tests.support import memory
from tests.support.models import TOLERANCE, gap, logprobs

ROWS = [
    {"question": "The sky is", "choices": ["blue", "a long word"], "label": 0},
    {"question": "Two and two make", "choices": ["five", "four"], "label": 1},
]


def test_a_local_task_is_scored_and_answered(tiny, contacted):
    task = {"test_split": "test", "doc_to_text": "question", "doc_to_target": "label"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(ROWS)}
    choosing = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices"}
    choosing["metric_list"] = [{"metric": "acc"}]
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    writing["generation_kwargs"] = {"until": ["\n\n"], "max_gen_toks": 4}
    writing["metric_list"] = [{"metric": "exact_match"}]

    with memory.deploy(model=tiny.source) as graph:
        graph.wait_for_replicas(1)
        model = LocalCompletionsAPI(model="default", base_url=f"{graph.url}/v1/completions")
        assert model.tokenizer_backend == "remote"
        assert model.tokenizer.eos_token_id == tiny.tokenizer.eos_token_id
        chat = [{"role": "user", "content": "Hi"}]
        assert model.tokenizer.apply_chat_template(chat) == tiny.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        samples = lm_eval.simple_evaluate(
            model,
            tasks=[task | choosing, task | writing],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )["samples"]
    assert contacted == {urlsplit(graph.url).port}

    encode = tiny.tokenizer.encode
    for row, chosen, written in zip(ROWS, samples["choose"], samples["write"], strict=True):
        prompt = encode(row["question"])
        expected = [sum(logprobs(tiny.base, prompt, encode(f" {c}"))) for c in row["choices"]]
        assert gap([score for score, _ in chosen["filtered_resps"]], expected) < TOLERANCE
        greedy = tiny.base.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        assert written["filtered_resps"] == [tiny.tokenizer.decode(greedy[0, len(prompt) :])]
