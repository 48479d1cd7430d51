"""When a replica's progress is worth a report."""

from types import SimpleNamespace

import pytest

from deployments.backends.base import Generation, Sample, SamplingParams, Token
from deployments.protocol import Assignment, TextRules
from deployments.replica.outputs import OutputProcessor
from tests.unit.test_text import smol
from weights.adapter import VersionKey


def assignment(*ids, **fields):
    samples = [Sample(id, 0) for id in ids]
    task = Generation(VersionKey("", 0), [1], SamplingParams(max_tokens=99), samples)
    return Assignment(task, TextRules(), **fields)


def end(outputs, *ids):
    outputs.record([Token(id, 5, 0.0, finish="length") for id in ids])
    return outputs.urgent


def test_a_samples_end_waits_for_its_groups():
    outputs = OutputProcessor(smol(), max_sequences=8)
    outputs.open(assignment(1, 2, 3))
    assert [end(outputs, id) for id in (1, 2, 3)] == [False, False, True]
    assert [progress.delta.finish_reason for progress in outputs.take()] == ["length"] * 3


@pytest.mark.parametrize("fields", [{"stream": True}, {"enough": 2}])
def test_an_end_that_someone_waits_for_is_reported_at_once(fields):
    outputs = OutputProcessor(smol(), max_sequences=8)
    outputs.open(assignment(1, 2, 3, **fields))
    assert end(outputs, 1)


def test_the_router_hears_at_once_when_a_full_replica_has_room():
    outputs = OutputProcessor(smol(), max_sequences=4)
    outputs.open(assignment(1, 2, 3, 4, 5))
    assert [end(outputs, id) for id in (1, 2)] == [False, True]
    outputs.take()
    assert not end(outputs, 3)
    outputs.open(assignment(6))  # The router counts 3, 4, 5 and 6.
    assert outputs.urgent


def test_tokens_that_nobody_waits_for_are_kept_back_for_a_while(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("deployments.replica.outputs.time", clock)
    monkeypatch.setattr("deployments.replica.outputs.QUIET_S", 4)
    now, outputs, seen = 0, OutputProcessor(smol()), []
    outputs.open(assignment(1))
    for now in (10, 11, 14, 15):  # noqa: B007
        outputs.record([Token(1, 5, 0.0)])
        seen.append(([len(one.delta.token_ids) for one in outputs.take()], outputs.unsent_s()))
    assert seen == [([1], 0), ([], 0), ([], 3), ([3], 0)]
