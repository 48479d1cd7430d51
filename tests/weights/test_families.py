"""Publishing to a graph in memory, for a hybrid, a mixture of experts and multimodal models."""

import httpx
import pytest

from rollgraph import InvalidAdapter
from rollgraph.protocol.wire import Recipe
from tests.support import memory
from tests.support.families import WITH_TEXT_CLASS, as_text_model, ids
from tests.support.graphs import pool
from tests.support.models import Model, assert_true_to
from weights.validate.layout import Layout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
ADAPTERS = {
    "qwen3_5_moe": {"target_modules": ["in_proj_qkv", "o_proj"], **EXPERTS},
    "qwen3_moe": {"modules_to_save": ["lm_head"]},
    "gemma3": {"trainable_token_indices": ids(3)},
}


def assert_served(client, model, unlike):
    [group] = client.generate([ids(40)], n=2, max_tokens=6, ignore_eos=True)
    assert_true_to(model, group, unlike=unlike)
    assert verdict(client) == verdict(client, model) == "ok"


def verdict(client, against=None):
    [report] = client.verify(against=against)
    return report.verdict


def adapted(load, seed, **config):
    model = Model(None)
    model.load = load
    return model.new_adapter(seed, **config)


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_rollbacks_and_full_weights(family, name):
    model, config = family(name), ADAPTERS[name]
    with memory.deploy(model=model.source) as graph, graph.connect("http") as client:
        adapter = model.new_adapter(1, **config)
        first = client.publish(adapter)
        assert_served(client, adapter, model.base)
        assert verdict(client, model.new_adapter(2, **config)) == "wrong_weights"
        client.rollback(0)
        assert_served(client, model.base, adapter)
        assert verdict(client, adapter) == "adapter_missing"
        client.rollback(first)
        httpx.post(f"{graph.url}/lora/unload").raise_for_status()
        assert_true_to(model.base, client.generate([ids(9)], max_tokens=6)[0], unlike=adapter)

        # From here on, the trainer has only the text model, if there is such a class.
        def retrained():
            whole = model.new_retrained(1)
            return as_text_model(whole) if name in WITH_TEXT_CLASS else whole

        on_top = adapted(retrained, 3, **config)
        with pytest.raises(InvalidAdapter, match="with other weights than the graph's model"):
            client.publish(on_top)
        full = client.publish(retrained().state_dict())
        assert_served(client, model.retrained(1), model.base)
        client.publish(on_top)
        assert_served(client, on_top, model.retrained(1))
        client.publish(adapter)
        assert [version.base for version in client.versions()[-2:]] == [full, 0]
        client.rollback(0)
        assert_true_to(model.base, client.generate([ids(9)], max_tokens=6)[0], unlike=on_top)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma3"])
def test_a_step_on_shared_weights(family, name):
    model, pools = family(name), [pool("cpu", shared_weights="announced")]
    with memory.deploy(model=model.source, pools=pools) as graph:
        graph.wait_for_replicas(1)
        client, shared = graph.client, graph.client.attach()
        with shared.step():
            shared.model.load_state_dict(model.retrained(1).state_dict())
        [group] = client.generate([ids(9)], max_tokens=6)
        assert_true_to(model.retrained(1), group, unlike=model.base)
        assert_true_to(shared.model, group)
        client.rollback(0)
        assert_true_to(
            model.base, client.generate([ids(9)], max_tokens=6)[0], unlike=model.retrained(1)
        )


def test_full_weights_that_an_earlier_release_stored_as_the_text_model(family, monkeypatch):
    model = family("qwen3_5_moe")
    text = as_text_model(model.retrained(1))

    def as_offered(self, tensors, config):
        return [Recipe(tensor.name, tensor.shape, []) for tensor in tensors]

    with memory.deploy(model=model.source, resume=True) as graph:
        graph.client.sleep()
        monkeypatch.setattr(Layout, "recipes", as_offered)
        monkeypatch.setattr(Layout, "complete", Layout.manifest)
        number = graph.client.publish(text)
        monkeypatch.undo()
        [manifest] = graph.state_dir.glob(f"*/default/v{number:06d}/manifest.json")
        assert '"model.norm.weight"' in manifest.read_text()
        graph.client.wake()
        assert_served(graph.client, text, model.base)
