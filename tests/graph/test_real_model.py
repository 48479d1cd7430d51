"""SmolLM2-135M in float32 against transformers + peft."""

import pytest
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from tests.support import models
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to

PROMPTS = [
    [{"role": "user", "content": "What is 12 times 7? Think step by step."}],
    "The three primary colours are",
]


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_two_replicas_stay_true_while_versions_are_published_under_load(cluster, smol, accepted):
    model = smol.new_adapter(1, std=0.01, r=16, lora_alpha=32)
    first = get_peft_model_state_dict(model)
    states = [
        {k: v * (f if "lora_B" in k else 1) for k, v in first.items()} for f in (0, 1, -1, 0.5)
    ]
    with cluster.deploy(model=smol.source, pools=[pool("cpu", replicas=2)]) as graph:
        graph.wait_for_replicas(2)
        client, asked = graph.client, []
        for version, state in enumerate(states):
            if version:
                assert client.publish(state, config=model.peft_config["default"]) == version
            for i, temperature in enumerate((0.6, 1.0, 1.3)):
                options = {"n": 2, "max_tokens": 24, "ignore_eos": True, "temperature": temperature}
                asked.append((version, temperature, client.submit(PROMPTS[i % 2], **options)))
            eventually(lambda: len(accepted) == len(asked) and graph.running())
        results = [
            (version, temperature, future.result()) for version, temperature, future in asked
        ]
        sequence = results[0][2].prompt_token_ids
        [score] = client.score([sequence], version=1)

    spans = [span for *_, group in results for r in group.rollouts for span in r.weight_versions]
    assert len({span.replica for span in spans}) == 2
    assert {span.version for span in spans} == {0, 1, 2, 3}
    for least, temperature, group in results:
        [version] = {span.version for r in group.rollouts for span in r.weight_versions}
        assert version >= least
        set_peft_model_state_dict(model, states[version])
        assert_true_to(model, group, temperature, unlike=smol.base if version else None)
    set_peft_model_state_dict(model, states[1])
    expected = models.logprobs(model, sequence[:1], sequence[1:])
    assert models.gap(score.logprobs, expected) < models.TOLERANCE
