"""Text and stop strings, however the tokens are split, reported or continued."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from deployments.backends.base import Generation, Sample, SamplingParams, Token
from deployments.protocol import Assignment, TextRules
from deployments.replica.outputs import OutputProcessor
from deployments.vocabulary import Vocabulary
from rollgraph import Rollout
from rollgraph.protocol.rollouts import extend
from tests.support import sentencepiece
from tests.support.models import SMOL
from weights.adapter import VersionKey

LETTERS = "ab \né🙂漢"
PIECES = st.lists(st.text(LETTERS, min_size=1, max_size=4), min_size=1, max_size=10)
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)
EVENTS = st.lists(st.sampled_from(["", "report", "move", "crash"]), min_size=1, max_size=30)


@functools.cache
def smol():
    return Tokenizer.from_pretrained(SMOL)


def roll_out(tokenizer, tokens, stop, events, prompt=(1,)):
    """Feed `tokens` through replicas' ledgers, with one of `events` after each."""
    rollout, events, ledger = Rollout(), list(events), None
    while not rollout.finish_reason:
        if ledger is None:
            ledger, at = OutputProcessor(tokenizer), len(rollout.token_ids)
            samples = [Sample(0, 0, list(rollout.token_ids))]
            task = Generation(
                VersionKey("", 0), list(prompt), SamplingParams(max_tokens=len(tokens)), samples
            )
            ledger.open(Assignment(task, TextRules(stop), {0: len(rollout.text)}))
        ended = ledger.record([Token(0, tokens[at], 0.0, finish=task.sampling.finish(0, at + 1))])
        at, event = at + 1, events.pop() if events else "report"
        if event != "crash" and (event or ended):
            for progress in ledger.take():
                extend(rollout, progress.delta)
        if event in ("move", "crash"):
            ledger = None
    return rollout


@settings(max_examples=400, derandomize=True, deadline=None)
@given(PIECES, STOPS, EVENTS)
def test_text_ends_before_the_first_stop_string(pieces, stop, events):
    tokens = [token for piece in pieces for token in smol().encode(piece).ids]
    rollout = roll_out(smol(), tokens, stop, events)
    for count in range(1, len(tokens) + 1):
        text = smol().decode(tokens[:count])
        if found := [text.index(s) for s in stop if s in text]:
            text = text[: min(found)]
            break
    assert (rollout.text, rollout.token_ids) == (text, tokens[:count])
    assert rollout.finish_reason == ("stop" if found else "length")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=20), EVENTS)
def test_any_bytes_decode_as_the_tokenizer_decodes_them(tokens, events):
    assert roll_out(smol(), tokens, [], events).text == smol().decode(tokens)


@pytest.mark.parametrize("event", ["", "report", "move", "crash"])
@pytest.mark.parametrize(
    ("stop", "text", "said"),
    [
        ("<|im_start|>", "Hi\n", "Hi\n<|im_start|>"),
        ("\n<|im_start|>user", "Hi", "Hi\n<|im_start|>user"),
        ("<|", "Hi\n", "Hi\n<|im_start|>"),
        ("\nuser", "Hi", "Hi\n<|im_start|>user"),
        ("start", "Hi\nuser ", "Hi\n<|im_start|>user start"),
        ("<|im_end|>", "Hi\nuser start now", "Hi\n<|im_start|>user start now"),
    ],
)
def test_a_stop_string_may_hold_a_skipped_special_token(stop, text, said, event):
    tokens = smol().encode("Hi\n<|im_start|>user start now").ids
    rollout = roll_out(smol(), tokens, [stop], ["report", event] * len(tokens))
    assert (rollout.text, smol().decode(rollout.token_ids, False)) == (text, said)
    assert rollout.stop_reason == (None if text.endswith("now") else stop)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(sentencepiece.KINDS), st.sampled_from(["Hi", "漢漢", "</s>"]), PIECES, EVENTS
)
def test_sentencepiece_text_gains_and_loses_nothing_in_mid_sequence(kind, before, pieces, events):
    tokenizer = sentencepiece.backend(kind)
    vocabulary = Vocabulary(tokenizer)
    tokens = [token for piece in pieces for token in vocabulary.encode_piece(piece)]
    prompt, text = tokenizer.encode(before).ids, "".join(pieces)
    assert vocabulary.text(prompt + tokens) == vocabulary.text(prompt) + text
    assert vocabulary.spell(tokens) == text
    assert roll_out(tokenizer, tokens, [], events, prompt).text == text


@pytest.mark.parametrize("prompt", ["Hi", "漢漢", "</s>" * 4])
def test_the_space_after_a_sentencepiece_prompt_is_kept(prompt):
    tokenizer = sentencepiece.backend("llama")
    tokens = [tokenizer.token_to_id(piece) for piece in ("▁there", "<0xC3>", "<0xA9>", "<0xE6>")]
    rollout = roll_out(tokenizer, tokens, [], [], tokenizer.encode(prompt).ids)
    assert rollout.text == " thereé\ufffd"


def test_a_character_that_the_prompt_cuts_is_finished_by_the_rollout():
    first, *rest = smol().encode("漢!").ids
    assert roll_out(smol(), rest, [], [], [first]).text == "漢!"
    assert roll_out(smol(), rest[-1:], [], [], [first]).text == "!"


def test_an_added_token_is_spelled_as_the_tokenizer_decodes_it():
    tokenizer = Tokenizer.from_str(sentencepiece.backend("llama").to_str())
    tokenizer.add_tokens(["▁▁▁"])  # as Gemma has
    assert Vocabulary(tokenizer).token_bytes(tokenizer.token_to_id("▁▁▁")) == b"   "
