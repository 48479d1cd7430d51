"""`replay_routing`, on transformers' own mixtures of experts."""

import gc

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rollgraph import Group, InvalidRequest, Rollout, replay_routing, to_tensors
from tests.support import families
from tests.support.routing import own_routing

INPUT = torch.tensor([families.ids(9, seed) for seed in range(4)])
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "num_kv_shared_layers": 0,  # Reentrant checkpointing loses the gradients of shared keys.
}
# Each takes its sizes from a family that is like it.
OTHERS = {
    "mixtral": ("gpt_oss", {"sliding_window": None, "layer_types": None}),
    "deepseek_v2": ("deepseek_v3", {"topk_method": "group_limited_greedy"}),
}


def new_model(name):
    torch.manual_seed(0)
    like, changes = OTHERS.get(name, (name, {}))
    config = AutoConfig.for_model(name, **families.FAMILIES[like][1] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module", params=[*families.MIXTURES, *OTHERS, "gemma4", "text class"])
def model(request, family, tmp_path_factory):
    if request.param in OTHERS:
        return new_model(request.param)
    if request.param == "gemma4":
        return families.build(tmp_path_factory.mktemp("gemma4"), "gemma4", **GEMMA_EXPERTS).load()
    if request.param == "text class":
        return AutoModelForCausalLM.from_pretrained(family("qwen3_5_moe").source)
    return family(request.param).load()


def other_routing(model, shift=3):
    return (own_routing(model, INPUT) + shift) % 8


def loss_of(model, rows=slice(None)):
    logits = model(input_ids=INPUT[rows], use_cache=False).logits
    return -logits.log_softmax(-1)[..., 7].sum()


def take_gradients(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def gradients_under(model, routing):
    with replay_routing(model, routing):
        loss_of(model).backward()
    return take_gradients(model)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-3)


def test_its_own_routing_changes_neither_the_loss_nor_the_gradients(model):
    loss = loss_of(model)
    loss.backward()
    expected = take_gradients(model)
    routing = own_routing(model, INPUT).flip(-1)
    routing[:, -2:] = -1
    with replay_routing(model, routing):
        torch.testing.assert_close(loss_of(model), loss)
    assert_close(gradients_under(model, routing), expected)


def test_another_routing_is_followed_only_inside_the_block(model):
    plain, routing = loss_of(model), other_routing(model)
    with replay_routing(model, routing):
        followed = own_routing(model, INPUT)
        assert abs(loss_of(model) - plain) > 1e-3
    has_experts = followed.flatten(0, 1).any(0).any(-1)
    assert torch.equal(followed[:, :, has_experts], routing[:, :, has_experts])
    assert loss_of(model) == plain


def test_every_forced_expert_has_weight_and_the_routers_learn(model):
    weights = []
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hook = experts[0].register_forward_pre_hook(lambda _, args: weights.append(args[2]))
    gradients = gradients_under(model, other_routing(model))
    hook.remove()
    assert (weights[0] > 0).all()
    ends = (".gate.weight", ".router.weight", ".router.proj.weight")
    routers = [gradient for name, gradient in gradients.items() if name.endswith(ends)]
    assert len(routers) == len(experts)
    assert all(gradient.abs().max() > 0 for gradient in routers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_micro_batches_give_the_same_gradients(model, reentrant):
    routing = other_routing(model)
    expected = gradients_under(model, routing)
    model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    try:
        assert_close(gradients_under(model, routing), expected)
        losses = []
        for rows in (slice(0, 2), slice(2, 4)):
            with replay_routing(model, routing[rows]):
                losses.append(loss_of(model, rows))
        sum(losses).backward()  # after both blocks
        assert_close(take_gradients(model), expected)
    finally:
        model.eval().activation_checkpointing_disable()


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_weights_follow_the_familys_formula(name):
    model = new_model(name)
    block, routing, seen = model.model.layers[-1].mlp, other_routing(model), []
    block.experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    with replay_routing(model, routing):
        loss_of(model)
    hidden, _, weights = seen
    router = block.router if name == "gpt_oss" else block.gate
    logits = (hidden @ router.weight.T + getattr(router, "bias", 0)).gather(
        1, routing[:, :, -1].flatten(0, 1)
    )
    scores = logits.sigmoid() if name == "deepseek_v3" else logits.exp()
    scale = 1.5 if name == "deepseek_v3" else 1
    torch.testing.assert_close(weights, scale * scores / scores.sum(-1, keepdim=True))


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
    ],
)
def test_a_peft_model_follows(targets):
    base = new_model("qwen3_moe")
    routing = other_routing(base)
    with replay_routing(base, routing):
        expected = loss_of(base)
    model = get_peft_model(base, LoraConfig(**targets))
    with replay_routing(model, routing):
        loss = loss_of(model)
    torch.testing.assert_close(loss, expected)
    loss.backward()
    assert any(gradient.abs().max() > 0 for gradient in take_gradients(model).values())


@pytest.mark.parametrize("name", families.MIXTURES)
def test_an_adapter_on_all_layers_trains_under_checkpointing(family, name):
    model = family(name).new_adapter(1).train()
    routing = other_routing(model)
    expected = gradients_under(model, routing)
    model.activation_checkpointing_enable()
    with replay_routing(model, routing):
        assert torch.equal(own_routing(model, INPUT)[:, :, -1], routing[:, :, -1])
        loss = loss_of(model)
    loss.backward()
    assert any(gradient.abs().max() > 0 for gradient in expected.values())
    assert_close(take_gradients(model), expected)


def test_the_hooks_go_with_the_graph():
    model = new_model("qwen3_moe")
    with replay_routing(model, other_routing(model)):
        loss = loss_of(model)
    del loss
    gc.collect()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_routing_that_does_not_fit_is_refused(micro):
    model = new_model("qwen3_moe")
    routing = other_routing(model)
    for wrong, message in [
        (None, "sample with routed_experts=True"),
        (routing[..., :1], "of the shape"),
        (routing[:, :, :1], "has 1 layers, and the model has 2"),
        (routing + 8, "names expert 15"),
        (routing[:2], "Slice them"),
        (routing.transpose(0, 1), "Slice them"),
    ]:
        with pytest.raises(InvalidRequest, match=message), replay_routing(model, wrong):
            loss_of(model)
    with pytest.raises(InvalidRequest, match="did not run"), replay_routing(model, routing):
        pass
    with pytest.raises(InvalidRequest, match="mixtures"), replay_routing(micro.base, routing):
        pass


def test_a_layer_that_cannot_follow_is_named():
    model = new_model("qwen3_moe")
    routing, block = other_routing(model), model.model.layers[1].mlp

    def by_sorting(hidden):
        scores, chosen = (hidden @ block.gate.weight.T).softmax(-1).sort(descending=True)
        return None, scores[:, :2], chosen[:, :2]

    block.gate.forward = by_sorting
    with pytest.raises(InvalidRequest, match=r"layer 1 .*topk"), replay_routing(model, routing):
        loss_of(model)
    block.forward = lambda hidden: hidden
    with pytest.raises(InvalidRequest, match=r"layer 1 .*fused"), replay_routing(model, routing):
        loss_of(model)


def group_of(*rollouts):
    settings = {"policy": "default", "options": {}, "logprobs_mode": "raw"}
    return Group(index=0, prompt_token_ids=[5, 6], rollouts=list(rollouts), **settings)


def rollout_of(count, positions):
    routing = np.full((positions, 3, 2), 300, np.uint16)
    return Rollout(token_ids=[7] * count, logprobs=[0.0] * count, routed_experts=routing)


def test_a_batch_has_no_experts_at_the_last_token_and_the_padding():
    batch = to_tensors([group_of(rollout_of(3, 4), rollout_of(1, 2), rollout_of(0, 0))])
    assert batch.routed_experts.shape == (3, 5, 3, 2)
    expected = [[300, 300, 300, 300, -1], [300, 300, -1, -1, -1], [-1] * 5]
    assert batch.routed_experts[:, :, 2, 1].tolist() == expected


def test_a_batch_has_the_routing_of_all_rows_or_of_none():
    plain = Rollout(token_ids=[7], logprobs=[0.0])
    assert to_tensors([group_of(plain)]).routed_experts is None
    for lacking in (plain, rollout_of(3, 2)):
        with pytest.raises(InvalidRequest, match=r"items\[1\] lacks routed_experts"):
            to_tensors([group_of(rollout_of(3, 4)), group_of(lacking)])
