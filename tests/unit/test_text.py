"""Text and stop strings, however the tokens are split, reported or continued."""

import functools

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from deployments.backends.base import Generation, Sample, Sampling, Token
from deployments.messages import TextRules, Work
from deployments.replica.ledger import Ledger
from rollgraph import Rollout
from rollgraph._rollouts import extend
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
            ledger, at = Ledger(tokenizer), len(rollout.token_ids)
            samples = [Sample(0, 0, list(rollout.token_ids))]
            task = Generation(
                VersionKey("", 0), list(prompt), Sampling(max_tokens=len(tokens)), samples
            )
            ledger.open(Work(task, TextRules(stop), {0: len(rollout.text)}))
        ended = ledger.record([Token(0, tokens[at], 0.0, finish=task.sampling.finish(0, at + 1))])
        at, event = at + 1, events.pop() if events else "report"
        if event != "crash" and (event or ended):
            for progress in ledger.take():
                extend(rollout, progress.gained)
        if event in ("move", "crash"):
            ledger = None
    return rollout


@settings(max_examples=1500, derandomize=True, deadline=None)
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


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=20), EVENTS)
def test_any_bytes_decode_as_the_tokenizer_decodes_them(tokens, events):
    assert roll_out(smol(), tokens, [], events).text == smol().decode(tokens)


def test_sentencepiece_keeps_the_space_after_the_prompt():
    pieces = ["<unk>", "▁Hi", "▁there", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert roll_out(tokenizer, [2, 3, 4, 1], [], ["move"] * 4).text == " thereé Hi"
