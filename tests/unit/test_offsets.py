"""A stream's offsets, when a stop string comes a token at a time."""

from deployments.ingress.openai.offsets import Offsets
from deployments.vocabulary import Speller, Vocabulary
from rollgraph import Rollout
from tests.support import sentencepiece


def test_a_token_waits_until_its_offset_is_certain():
    vocabulary = Vocabulary(sentencepiece.backend("llama"))
    red, green, blue, there = vocabulary.encode_piece(" red green blue there")
    offsets = Offsets(Speller(vocabulary, [], skip_special=True))
    sent = []
    for token, text, end in [
        (red, "", None),
        (green, " r", None),
        (blue, "", None),
        (there, "ed gr", "stop"),
    ]:
        part = offsets.settled(Rollout(token_ids=[token], text=text, finish_reason=end))
        sent.append((part.text, part.token_ids, offsets.take(len(part.token_ids))))
    assert sent == [
        ("", [red], [0]),
        (" r", [], []),
        ("", [], []),
        ("ed gr", [green, blue, there], [4, 7, 7]),
    ]
