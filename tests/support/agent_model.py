"""A tiny model that uses a tool with no constraint on it, so that an agent needs no settings.

At each turn it thinks, and calls `weather`. Once the context holds the word "rain", it answers.
Some of its dimensions hold that script. The others are random, and choose between the tokens that
the script allows, so its logprobs depend on the whole context as a real model's do.
"""

import torch

from tests.support import models
from tests.support.models import EOS, TOLERANCE, gap

QUESTION, ANSWER = "Do I need a coat?", "Take a coat."
RESULTS = ("No news.", "Ask again.", "rain")  # so an episode has four turns
_MOODS, _PLANS = ("Hmm,", "Well,", "Right,"), (" look.", " check.", " see.")
# Neither the thought nor the call has the white space with which Qwen3's template would write it.
_OPENING, _CITIES = '\n{"name":"weather","arguments":{"city":', ('"Oslo"}}\n', '"Rome"}}\n')
_NEXT = {
    (): ("<think>",),  # after any other token
    ("<think>",): _MOODS,
    _MOODS: _PLANS,
    _PLANS: ("</think>",),
    ("</think>",): ("<tool_call>",),
    ("<tool_call>",): (_OPENING,),
    (_OPENING,): _CITIES,
    _CITIES: ("</tool_call>",),
    ("</tool_call>", ANSWER): ("<|im_end|>",),
}
# The first dimensions say which row of `_NEXT` applies. These two follow them.
_IS_RAIN, _SAW_RAIN = len(_NEXT), len(_NEXT) + 1
_SCRIPT = slice(0, _SAW_RAIN + 1)


@torch.no_grad()
def build(folder):
    tokenizer = models.byte_tokenizer()
    words = [word for words in _NEXT for word in words]
    tokenizer.add_tokens([*words, "<tool_response>", "</tool_response>", "rain"])
    tokenizer.chat_template = models.chat_template("qwen3")
    shape = {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    network = models.Model(models.build(folder, "llama", 0, tokenizer, **shape)).load()
    ids = tokenizer.convert_tokens_to_ids
    embedding, head = network.model.embed_tokens.weight, network.lm_head.weight

    embedding[:, _SCRIPT], head[:, _SCRIPT] = 0, 0
    embedding[:, 0] = 1
    for row, (before, after) in enumerate(_NEXT.items()):
        if before:
            embedding[ids(list(before)), 0], embedding[ids(list(before)), row] = 0, 1
        head[:, row] = -500
        head[ids(list(after)), row] = 0
        if before != ("</think>",):
            head[ids(ANSWER), row] = -1e5
    for layer in network.model.layers:
        layer.self_attn.o_proj.weight[_SCRIPT] = layer.mlp.down_proj.weight[_SCRIPT] = 0

    # One head attends evenly to the whole context, and so finds the word wherever it is.
    attention = network.model.layers[0].self_attn
    embedding[ids("rain"), _IS_RAIN] = 1
    attention.q_proj.weight[: attention.head_dim] = attention.v_proj.weight[0] = 0
    attention.v_proj.weight[0, _IS_RAIN] = attention.o_proj.weight[_SAW_RAIN, 0] = 1
    head[ids(ANSWER), _SAW_RAIN] = 1e6

    network.save_pretrained(folder)
    return models.Model(str(folder))


def assert_whole_episode(model, token_ids, mask, logprobs):
    """It has every turn and every result, and the logprobs that transformers gives its ids."""
    text = model.tokenizer.decode(token_ids)
    assert all(part in text for part in (QUESTION, *RESULTS))
    sampled = [token for token, own in zip(token_ids, mask, strict=True) if own]
    assert sampled.count(EOS) == len(RESULTS) + 1
    assert model.tokenizer.decode(sampled).endswith(f"{ANSWER}<|im_end|>")
    expected = [0.0, *models.logprobs(model.base, token_ids[:1], token_ids[1:])]
    places = [place for place, own in enumerate(mask) if own]
    assert gap([logprobs[i] for i in places], [expected[i] for i in places]) < TOLERANCE
    assert sum(logprobs) < -0.1  # it had choices, or any context would give these logprobs
