"""SmolVLM-256M through a graph, on each backend."""

import pytest

from tests.support.engines import ALL, need
from tests.support.graphs import pool, with_openblas
from tests.support.images import BLUE, RED, SMOLVLM, Reference, chat, data_url

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def seeing(cluster):
    need("vllm", "mlx_vlm")
    vllm = {"max_lora_rank": 8, "kv_cache_memory_bytes": 1 << 27, "skip_mm_profiling": True}
    own = {"vllm": {"engine": vllm}, "mlx": {"runtime_env": with_openblas()}}
    pools = [pool(name, backend=name, max_sequences=4, **own.get(name, {})) for name in ALL]
    config = {"max_model_len": 512, "images": {"splitting": False}, "hang_timeout_s": 400}
    with cluster.deploy(model=SMOLVLM, pools=pools, **config) as graph:
        graph.wait_for_replicas(3)
        yield graph


@pytest.fixture(scope="module")
def trained(seeing):
    reference = Reference(SMOLVLM, do_image_splitting=False)
    seeing.client.publish(reference.adapted())
    return reference


@pytest.mark.parametrize("backend", ALL)
def test_smolvlm_sees_each_image_and_is_true(seeing, trained, backend):
    for file, colour in ((RED, "red"), (BLUE, "blue")):  # the same ids, one after the other
        [group] = seeing.client.generate(
            [chat(data_url(file))], pool=backend, temperature=0, max_tokens=2
        )
        [rollout] = group.rollouts
        assert colour in rollout.text.lower()
        trained.assert_true([file], group.prompt_token_ids, rollout.token_ids, rollout.logprobs)
