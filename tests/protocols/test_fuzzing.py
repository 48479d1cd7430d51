"""schemathesis, on the OpenAPI spec."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.support.keys import SAMPLING, WRITER, guarded_graph


@pytest.fixture
def guarded(micro, tmp_path):
    with guarded_graph(micro, tmp_path) as graph:
        yield graph


def test_fuzzing_finds_no_server_error_and_no_hang(guarded):
    spec = schemathesis.openapi.from_url(f"{guarded.url}/openapi.json", headers=WRITER)
    served = set()
    for operation in (result.ok() for result in spec.get_all_operations()):
        for mode in schemathesis.GenerationMode:

            @seed(0)
            @settings(
                max_examples=int(os.environ.get("FUZZ_EXAMPLES", 30)),
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode))
            def send(case):
                bodies = [case.body]
                # Random fields are seldom all valid, so one also goes into a request that is.
                if case.path in SAMPLING and isinstance(case.body, dict):
                    bodies.append(SAMPLING[case.path] | dict(list(case.body.items())[-1:]))
                    bodies += [] if case.path in served else [SAMPLING[case.path]]
                for case.body in bodies:
                    reply = case.call(base_url=guarded.url, headers=WRITER, timeout=60)
                    assert reply.status_code < 500, reply.text
                    if reply.status_code == 200:
                        served.add(case.path)
                if case.path.endswith(("/pause", "/sleep")):
                    guarded.client.resume()

            has_input = operation.body or operation.query
            if has_input or mode is schemathesis.GenerationMode.POSITIVE:
                send()
    assert served >= SAMPLING.keys()
