"""One pass for each engine through a graph on Ray. tests/engines has the rest of their conduct."""

import httpx
import pytest

from rollgraph import InvalidAdapter, Prompt
from tests.support import models
from tests.support.engines import ALL, assert_ratio_is_1, interrupted, need
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import TOLERANCE, assert_true_to, gap, ids

pytestmark = pytest.mark.extended


def serves(graph, pool, model, **options):
    """It samples, goes on with a rollout and scores, all true to `model`."""
    client, options = graph.client, {"pool": pool, **options}
    prompts = [ids(70), Prompt(ids(9), top_p=0.9, temperature=0.7), Prompt(ids(6), regex="[0-9]+")]
    plain, cut, constrained = client.generate(prompts, n=2, max_tokens=6, seed=0, **options)
    assert_true_to(model, plain)
    [whole] = client.continue_rollouts([interrupted(cut, 3)])
    assert [len(rollout.token_ids) for rollout in whole.rollouts] == [6, 6]
    assert all(rollout.text.isdigit() for rollout in constrained.rollouts)
    assert_ratio_is_1(model, [plain, cut, whole, constrained])
    [score] = client.score([ids(70)], start=60, **options)
    assert gap(score.logprobs, models.logprobs(model, ids(70)[:60], ids(70)[60:])) < TOLERANCE
    eventually(graph.is_idle)
    assert httpx.post(f"{graph.url}/reset_prefix_cache").json() == {"success": True}


@pytest.mark.parametrize("pool", ALL)
def test_an_engine_serves_each_version_and_lets_it_go(mixed, pool, tiny, policy, accepted):
    client, [before] = mixed.client, mixed.replicas(pool)
    for seed in (1, 2):
        client.publish(tiny.adapter(seed), policy=policy)
        serves(mixed, pool, tiny.adapter(seed), policy=policy)

    accepted.clear()
    futures = [client.submit(ids(5, i), n=4, pool=pool, policy=policy, **ENDLESS) for i in range(8)]
    eventually(lambda: len(accepted) == 8 and mixed.running())
    client.delete_policy(policy)
    aborted = [rollout for future in reversed(futures) for rollout in future.abort().rollouts]
    assert {rollout.finish_reason for rollout in aborted} == {"abort"}
    assert all(len(rollout.logprobs) == len(rollout.token_ids) for rollout in aborted)
    eventually(lambda: f"{policy}@2" not in mixed.replicas(pool)[0]["versions"])
    assert_true_to(tiny.base, client.generate([ids(5)], max_tokens=3, pool=pool)[0])
    # Failover would hide an engine that the test killed.
    assert [replica["id"] for replica in mixed.replicas(pool)] == [before["id"]]


def test_tinygrad_serves_a_gguf_file_and_takes_no_weights(cluster, tiny, tmp_path):
    need("tinygrad", "gguf")
    file = models.as_gguf(tiny.source, tmp_path / "tiny.gguf")
    with cluster.deploy(model=file, pools=[{"name": "packed", "num_cpus": 1}]) as graph:
        graph.wait_for_replicas(1)
        [before] = graph.replicas()
        serves(graph, "packed", tiny.base)
        for weights in (tiny.adapter(1), tiny.base):
            with pytest.raises(InvalidAdapter, match="GGUF"):
                graph.client.publish(weights)
        text = "In 2024,  東京's 12 trains\n\n ran.<|im_end|>"
        chat = [{"role": "user", "content": text}]
        rendered = tiny.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        assert graph.client.tokenize(chat) == rendered["input_ids"]
        assert graph.client.detokenize(graph.client.tokenize(text)) == text
        assert [(r["id"], r["backend"]) for r in graph.replicas()] == [(before["id"], "tinygrad")]
