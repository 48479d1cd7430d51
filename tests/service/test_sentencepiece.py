"""A model whose tokenizer adds a space at the start of a sequence, and drops it again."""

import httpx
import pytest

from tests.support import memory, models, sentencepiece


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = sentencepiece.llama()
    source = models.build(tmp_path_factory.mktemp("llama"), "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(source)
    with memory.deploy(model=source, dtype="float32") as graph:
        graph.wait_for_replicas(1)
        yield graph


@pytest.mark.parametrize("said", [" Hi there", "漢é"])
def test_a_second_turn_is_the_text_that_was_sent(llama, policy, said):
    client, messages = llama.client, [{"role": "user", "content": "Hi"}]
    [first] = client.generate([messages], session=policy, choice=[said], seed=0)
    [rollout] = first.rollouts
    assert rollout.text == said
    messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "ab"}]
    text = sentencepiece.llama().apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    [second] = client.generate([messages], session=policy, max_tokens=1)
    assert client.detokenize(second.prompt_token_ids) == client.detokenize(
        client.tokenize(text, add_special_tokens=False)
    )
    assert len(client.trajectory(policy)) == 1


def test_a_turn_that_ends_in_byte_pieces_is_found_again(llama, policy):
    [first] = llama.client.generate(["漢漢"], session=policy, choice=["é there"], stop="there")
    [second] = llama.client.generate(["漢漢é thereab"], session=policy, max_tokens=1)
    said = first.prompt_token_ids + first.rollouts[0].token_ids
    assert second.prompt_token_ids[: len(said)] == said
    assert llama.client.detokenize(second.prompt_token_ids[len(said) :]) == "ab"
    assert len(llama.client.trajectory(policy)) == 1


def test_a_forced_phrase_gains_no_space(llama):
    thinking = {"decoding": "thinkdeeper", "prefill": "Hi", "max_thinking_tokens": 0}
    [group] = llama.client.generate(["ab"], max_tokens=30, seed=0, **thinking)
    assert group.rollouts[0].text.startswith("<think>\nHi</think>")


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_of_an_echo_allow_for_the_leading_space(llama, as_ids):
    prompt = "red 漢 blue"
    if as_ids:
        prompt = llama.client.tokenize(prompt, add_special_tokens=False)
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "choice": [" green"]}
    [choice] = httpx.post(f"{llama.url}/v1/completions", json=body).json()["choices"]
    assert choice["text"] == "red 漢 blue green"
    expected = [0] * (not as_ids) + [0, 3, 4, 4, 4, 5, 10]
    assert choice["logprobs"]["text_offset"][: len(expected)] == expected
