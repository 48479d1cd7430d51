"""The code in the docs that publishes to the default policy, and so needs a graph of its own."""

import importlib
import itertools
import re
import runpy

import pytest
import torch

import rollgraph
from benchmarks.server import ROOT
from tests.support import memory
from tests.support.docs import TUTORIAL, block, blocks_in
from tests.support.models import assert_true_to


@pytest.fixture
def client(micro):
    with memory.deploy(model=micro.source) as graph:
        graph.wait_for_replicas(1)
        yield graph.client


def test_the_tutorials_trainer(client, micro, monkeypatch, capsys):
    monkeypatch.setattr(rollgraph, "connect", lambda: client)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    task, set_up, loop = blocks_in(TUTORIAL)
    exec(task, names := {})
    # A random model never names the right number, so the real reward would give no gradient.
    names["rewards"] = lambda group: torch.tensor([r.token_ids[0] % 2.0 for r in group.rollouts])
    exec(set_up + loop.replace("range(1, 13)", "range(1, 3)"), names)
    assert "verify: ok" in capsys.readouterr().out
    assert len({version.digest for version in client.versions()}) == 3
    assert_true_to(names["model"], client.generate(["Once"], max_tokens=4)[0])


def test_publishing_full_weights(client, micro):
    exec(block("full_model"), {"client": client, "full_model": micro.retrained(1)})
    [group] = client.generate(["Once"], max_tokens=4, ignore_eos=True)
    assert_true_to(micro.retrained(1), group, unlike=micro.base)


def test_the_full_fine_tuning_example(micro, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    # A random model never names the right number, so every group would be dropped.
    monkeypatch.setattr("task.reward", lambda group, rollout: rollout.token_ids[0] % 2.0)
    with memory.deploy(model=micro.source) as graph:
        monkeypatch.setattr("sys.argv", ["full_grpo.py", "--url", graph.url, "--steps=2"])
        runpy.run_path(ROOT / "examples" / "full_grpo.py", run_name="__main__")
    steps = re.findall(r"KL (\S+)  published version (\d)", capsys.readouterr().out)
    [(first_kl, first), (second_kl, second)] = steps
    assert (first, second) == ("2", "3")
    assert abs(float(first_kl)) < 1e-7 < float(second_kl)  # Version 0 stays the reference.


def test_the_agent_training_example(tiny, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    example = importlib.import_module("agent_grpo")
    play, rewards, played = example.play, itertools.cycle((0.0, 1.0)), []

    def with_some_reward(*args):
        """A random model never calls with the right numbers, and would get no gradient."""
        trajectories, _ = play(*args)
        played.append(trajectories)
        return trajectories, next(rewards)

    monkeypatch.setattr(example, "play", with_some_reward)
    monkeypatch.setattr(example, "QUESTIONS", 1)
    with memory.deploy(model=tiny.source) as graph:
        monkeypatch.setattr("sys.argv", ["agent_grpo.py", "--url", graph.url, "--steps=1"])
        example.main()
        assert len({version.digest for version in graph.client.versions()}) == 2
    assert [len(trajectories) for trajectories in played] == [1] * example.EPISODES
    assert "step  1  reward 0.50" in capsys.readouterr().out
