"""What the trainers of `trainers.py` do. It imports little, so that they start quickly."""

import time

import torch

import rollgraph
from benchmarks.broadcaster import Broadcaster
from tests.support.trainers import state


def join(url, address, tensors):
    state.broadcaster = Broadcaster(url, address, tensors)


def update(step, tensors):
    state.broadcaster.update(step, tensors)


def send(*tensors):
    state.broadcaster.send(*tensors)


def attach(url):
    state.shared = rollgraph.connect(url).attach()
    state.optimizer = torch.optim.SGD(state.shared.model.parameters(), lr=0.05)
    return state.shared.version


def weights():
    return {name: t.numpy().copy() for name, t in state.shared.model.state_dict().items()}


def backward():
    tokens = torch.arange(100, 130)[None]
    state.optimizer.zero_grad()
    state.shared.model(tokens, labels=tokens).loss.backward()


def train(mode="wait", until_file=None, fault=None):
    backward()
    with state.shared.step(mode):
        state.optimizer.step()
        while until_file and not until_file.exists():
            time.sleep(0.01)
        if fault == "raise":
            raise ArithmeticError("injected")
        if fault == "nan":
            state.shared.model.model.norm.weight.data[0] = torch.nan
    return state.shared.version


def train_unannounced():
    backward()
    state.optimizer.step()


def read_every_weight():
    return sum(float(parameter.detach().sum()) for parameter in state.shared.model.parameters())
