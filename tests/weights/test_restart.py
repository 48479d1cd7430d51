"""A graph that starts on stored versions does not guess which of them a request means."""

import contextlib
import json
import signal
import sqlite3

import httpx
import pytest
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from typer.testing import CliRunner

from rollgraph import Unavailable, UnknownSession, UnknownVersion
from rollgraph.cli import app
from tests.support import memory, models
from tests.support.models import assert_true_to
from weights import session_store
from weights.model.info import SetupError

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def graph(micro, tmp_path):
    with memory.deploy(model=micro.source, keep_versions=2, adapter_roots=[str(tmp_path)]) as graph:
        yield graph


def assert_serves(client, model, number, **options):
    [group] = client.generate(["Once"], n=2, max_tokens=4, ignore_eos=True, **options)
    assert {span.version for r in group.rollouts for span in r.weight_versions} == {number}
    assert_true_to(model, group)


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def test_a_restored_policy_serves_only_named_versions_until_it_is_told(graph, micro):
    for policy in ("default", "mine"):
        for seed in (1, 2):
            graph.client.publish(micro.adapter(seed), policy=policy)
    graph.restart()
    message = r"'default' has versions from before.*\[1, 2\].*rollback 2.*--resume.*--fresh"
    with graph.connect() as client:
        assert client.status()["undecided"] == ["default", "mine"]
        for call in (lambda: client.generate(["a"]), lambda: client.score([[5, 6]]), client.verify):
            with pytest.raises(UnknownVersion, match=message):
                call()
        for route in ("v1/completions", "generate", "internal/rollout"):
            reply = httpx.post(f"{graph.url}/{route}", json={"prompt": "a"})
            assert (reply.status_code, "--resume" in reply.text) == (404, True)
        assert_serves(client, micro.base, 0, version=0)
        assert_serves(client, micro.adapter(1), 1, version=1)

        assert client.rollback(1) == 3
        for part in ("weights", "router"):  # neither forgets the choice, nor makes one
            graph.kill(part)
            assert_serves(client, micro.adapter(1), 3)
            with pytest.raises(UnknownVersion, match="'mine' has versions from before"):
                client.generate(["a"], policy="mine")
        assert client.publish(micro.adapter(3), policy="mine") == 3
        assert_serves(client, micro.adapter(3), 3, policy="mine")


def test_the_command_line_does_not_guess_either(graph, micro, tmp_path):
    graph.client.publish(micro.adapter(1))
    (tmp_path / "prompts.txt").write_text("Once\n")
    command = [
        "generate",
        f"{tmp_path}/prompts.txt",
        "--max-tokens=2",
        "-o",
        f"{tmp_path}/out.jsonl",
    ]
    for resume, exit_code in [(None, 1), (False, 0)]:
        graph.restart(resume=resume)
        assert CliRunner().invoke(app, [*command, "--url", graph.url]).exit_code == exit_code
    assert json.loads((tmp_path / "out.jsonl").read_text())["rollout_version"] == 0


@pytest.mark.parametrize(
    ("flags", "resume"), [([], None), (["--resume"], True), (["--fresh"], False)]
)
def test_the_flags_of_serve_reach_the_config(flags, resume, monkeypatch):
    configs = []

    def start_nothing(config, host, port, engine_flags):
        configs.append(config)
        raise Unavailable("not started")

    monkeypatch.setattr("rollgraph.cli.serve.LocalGraph", start_nothing)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    CliRunner().invoke(app, ["serve", "some/model", *flags])
    assert [config.get("resume") for config in configs] == [resume]


def test_resume_goes_on_and_fresh_starts_anew_and_erases_nothing(graph, micro, tmp_path):
    graph.client.publish(micro.adapter(1))
    graph.client.publish(micro.retrained(1))
    first = saved(micro.adapter(2), tmp_path)
    for changes, model, number in [
        ({"resume": False}, micro.base, 0),
        ({"resume": True, "adapter": first}, micro.retrained(1), 2),
        ({"resume": False}, micro.adapter(2), 3),
    ]:
        graph.restart(**changes)
        with graph.connect() as client:
            assert_serves(client, model, number)
            graph.kill("weights")
            assert_serves(client, model, number)
            assert client.status()["policies"] == {"default": number}
            assert [version.number for version in client.versions()][:2] == [1, 2]
    with graph.connect() as client:
        assert_serves(client, micro.adapter(1), 1, version=1)
        assert_serves(client, micro.retrained(1), 2, version=2)


@pytest.mark.parametrize("transport", ["handle", "http"])
def test_a_client_from_before_goes_on_by_itself(graph, micro, transport, tmp_path):
    with graph.connect(transport) as trainer:
        trainer.publish(micro.retrained(1))
        graph.restart(resume=False)
        with graph.connect(transport) as fresh:
            graph.restart(resume=None)
            assert_serves(trainer, micro.retrained(1), 1)
            assert_serves(fresh, micro.base, 0)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapter = get_peft_model(micro.new_retrained(1), config).eval()
        trainer.publish(get_peft_model_state_dict(adapter), config=config)
        assert_serves(trainer, adapter, 2)

        graph.restart(state_dir=str(tmp_path))
        with pytest.raises(UnknownVersion, match="another state_dir"):
            trainer.generate(["a"])


@pytest.mark.parametrize("resume", [None, False])
def test_a_new_adapter_does_not_land_on_an_earlier_runs_full_weights(graph, micro, resume):
    graph.client.publish(micro.retrained(1))
    graph.restart(resume=resume)
    adapter = micro.adapter(1)
    state, config = get_peft_model_state_dict(adapter), adapter.peft_config["default"]
    with graph.connect() as client:
        client.publish(adapter, policy="new")
        assert_serves(client, adapter, 1, policy="new")
        assert [report.verdict for report in client.verify(policy="new", against=adapter)] == ["ok"]
        client.publish(state, config=config)
        assert_serves(client, adapter, 2)


def test_atropos_runs_on_what_its_own_trainer_loaded_in_this_run(graph, micro, tmp_path):
    def load(name, seed):
        body = {"lora_name": name, "lora_path": saved(micro.adapter(seed), tmp_path / name)}
        httpx.post(f"{graph.url}/v1/load_lora_adapter", json=body).raise_for_status()

    def assert_generates(model):
        reply = httpx.post(f"{graph.url}/generate", json={"prompt": "Once", "logprobs": 0}).json()
        logprobs = [value for [table] in reply["logprobs"][0] for value in table.values()]
        models.assert_sampled_from(
            model, reply["prompt_token_ids"], reply["token_ids"][0], logprobs
        )

    graph.wait_for_replicas(1)
    load("final", 1)
    load("trl-policy-v1", 2)
    assert_generates(micro.adapter(1))
    graph.restart()
    assert_generates(micro.base)

    body = {"adapter_path": saved(micro.adapter(3), tmp_path / "own"), "adapter_name": "final"}
    httpx.post(f"{graph.url}/lora/load", json=body).raise_for_status()
    load("trl-policy-v2", 2)
    assert_generates(micro.adapter(3))
    graph.restart()
    reply = httpx.post(f"{graph.url}/generate", json={"prompt": "Once"})
    assert (reply.status_code, "--resume" in reply.text) == (404, True)
    graph.restart(resume=False)
    assert_generates(micro.base)


def test_later_turns_never_pass_for_a_whole_session(graph):
    client, options = graph.client, {"session": "episode", "max_tokens": 2}
    [group] = client.generate([HELLO], **options)
    graph.restart()
    chat = [*HELLO, {"role": "assistant", "content": group.rollouts[0].text}, *HELLO]
    models.sampled(client.generate([chat], **options))
    with pytest.raises(UnknownSession, match=r"lost.*restarted"):
        client.trajectory("episode")
    graph.restart(resume=False)
    client.generate([HELLO], **options)
    assert len(client.trajectory("episode")) == 1


def test_sessions_in_a_newer_format_are_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / session_store.FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SetupError, match="has format 2; this rollgraph reads 1"):
        session_store.SessionStore(tmp_path, begins_run=True, forget=False)
