"""API keys, other origins, remote code and TLS; and schemathesis on the OpenAPI spec."""

import json
import os
from pathlib import Path
from unittest import mock

import httpx
import pytest
import schemathesis
import trustme
from hypothesis import HealthCheck, Phase, given, seed, settings

import rollgraph
from benchmarks.server import serve_run
from rollgraph import Unauthorized, Unavailable
from tests.support import models
from tests.support.engines import Engine
from tests.support.graphs import pool
from weights.base_model import describe
from weights.model_info import SetupError

KEYS = {"ROLLGRAPH_API_KEY": "reader", "ROLLGRAPH_ADMIN_KEY": "writer"}
READER, WRITER = ({"authorization": f"Bearer {key}"} for key in KEYS.values())
SAMPLING = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4},
    "/inference/v1/generate": {"token_ids": list(range(60))},
    "/generate": {"prompt": "a"},
}
READING = {*SAMPLING, "/internal/rollout", "/tokenize", "/detokenize"}


@pytest.fixture(scope="module")
def guarded(cluster, tiny, tmp_path_factory):
    config = {
        "chat_template": "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}:",
        "max_model_len": 64,
        "max_n": 4,
        "adapter_roots": [str(tmp_path_factory.mktemp("none"))],
    }
    with mock.patch.dict(os.environ, KEYS):
        deployed = cluster.deploy(model=tiny.source, pools=[pool("cpu")], **config)
        graph = deployed.__enter__()
    try:
        graph.wait_for_replicas(1)
        yield graph
    finally:
        deployed.__exit__(None, None, None)


def test_every_route_but_health_needs_the_key(guarded):
    with httpx.Client(base_url=guarded.url, timeout=60) as http:
        paths = http.get("/openapi.json", headers=READER).json()["paths"]
        routes = [(method, path) for path, own in paths.items() for method in own]
        assert len(routes) > 30
        for method, path in [*routes, ("get", "/openapi.json"), ("post", "/rpc/status")]:
            for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "reader"}):
                status = http.request(method, path, headers=headers).status_code
                assert status == (200 if path == "/health" else 401), path
        for method, path in routes:
            changes = method == "post" and path not in READING
            assert (http.request(method, path, headers=READER).status_code == 403) == changes, path
        assert http.get("/health").json().keys() == {"ok", "state", "message"}
        assert http.get("/dashboard").headers["www-authenticate"].startswith("Basic")
        assert http.get("/dashboard", auth=("", "reader")).status_code == 200
        foreign = {"origin": "https://other.example"}
        assert http.post("/resume", auth=("", "writer"), headers=foreign).status_code == 403
        assert http.post("/resume", headers=WRITER).status_code == 200


def test_the_python_client_sends_its_key(guarded, tiny, policy, monkeypatch):
    with pytest.raises(Unauthorized, match="ROLLGRAPH_API_KEY"):
        guarded.connect("http")
    monkeypatch.setenv("ROLLGRAPH_API_KEY", "reader")
    with guarded.connect("http", policy=policy) as reader:
        assert reader.generate(["a"], max_tokens=1, policy="default")
        for change in (
            lambda: reader.publish(tiny.adapter(1)),
            reader.pause,
            lambda: reader.pin(0),
        ):
            with pytest.raises(Unauthorized, match="ROLLGRAPH_ADMIN_KEY"):
                change()
    with guarded.connect("http", policy=policy, api_key="writer") as writer:
        assert writer.publish(tiny.adapter(1)) == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.example:8000"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_a_page_from_another_origin_is_refused(graph, headers, status):
    body = json.dumps({"prompt": "a", "max_tokens": 1})  # as text/plain, it needs no preflight
    reply = httpx.post(f"{graph.url}/v1/completions", content=body, headers=headers, timeout=60)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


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


def test_remote_code_runs_only_if_the_config_says_so(tmp_path, monkeypatch):
    folder, marker = Path(models.build(tmp_path / "model", "llama")), tmp_path / "ran"
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig): pass\nclass Model(LlamaForCausalLM): config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    Engine(str(folder))  # transformers knows the family, and uses its own code
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own"}))
    with pytest.raises(SetupError, match="only with trust_remote_code: true"):
        describe("own", str(folder), None, None)
    assert not marker.exists()
    trusted = describe("own", str(folder), None, None, trusted=True)
    assert marker.exists()
    with pytest.raises(SetupError, match="does not run a model's own code"):
        trusted.refuse_remote_model("torch")


def test_serve_run_with_tls_and_a_key_from_the_environment(tiny, tmp_path, monkeypatch):
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("ROLLGRAPH_API_KEY", "secret")
    with serve_run({"ssl_certfile": pem, "ssl_keyfile": pem}, model=tiny.source) as server:
        url = server.url.replace("http:", "https:")
        with pytest.raises(Unavailable, match="not trusted"):
            rollgraph.connect(url, timeout_s=300)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with rollgraph.connect(url, timeout_s=300) as client:
            assert client.publish(tiny.adapter(1)) == 1
        with pytest.raises(Unauthorized):
            rollgraph.connect(url, api_key="wrong")
        assert "guarded by ROLLGRAPH_API_KEY" in server.log()
        assert "secret" not in server.log()
