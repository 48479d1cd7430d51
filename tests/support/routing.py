"""What transformers' own mixtures of experts choose, as the judge of routed experts."""

import re

import numpy as np
import torch


def own_routing(model, input_ids):
    """`[rows, tokens, layers, k]`, read from what each layer's experts are given."""
    seen, handles = {}, []
    for name, module in model.named_modules():
        if match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):

            def note(module, args, layer=int(match[1])):
                seen[layer] = args[1].reshape(*input_ids.shape, -1)

            handles.append(module.register_forward_pre_hook(note))
    with torch.no_grad():
        model(input_ids=input_ids)
    for handle in handles:
        handle.remove()
    dense = torch.zeros_like(next(iter(seen.values())))
    layers = model.config.get_text_config().num_hidden_layers
    return torch.stack([seen.get(layer, dense) for layer in range(layers)], dim=2)


def routing_of(model, token_ids):
    """As a rollout has it: for all the tokens but the last."""
    return own_routing(model, torch.tensor([token_ids[:-1]]))[0].numpy()


def same_experts(one, other):
    """The order of a position's experts means nothing."""
    return np.array_equal(np.sort(one), np.sort(other))
