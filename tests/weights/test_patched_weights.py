"""Full weights in 16 bits travel, and are stored, as the elements that have changed."""

import asyncio
import errno
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollgraph import InvalidAdapter, Unavailable
from rollgraph.protocol import wire
from tests.support import memory
from tests.support.families import ids
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to
from tests.weights.test_full_weights import on_top


class Trainer:
    def __init__(self, micro, graph, transport="handle"):
        self.graph, self.client = graph, graph.connect(transport)
        self.model = AutoModelForCausalLM.from_pretrained(micro.source, dtype=torch.bfloat16)
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        self.history, self.sent, self.after_upload = {}, 0, None
        self._source, self._random = micro.source, torch.Generator().manual_seed(0)
        call = self.client._async._transport.call

        async def spy(route, request):
            reply = await call(route, request)
            if route is wire.UPLOAD:
                self.sent += len(request.tensors)
                if self.after_upload:
                    action, self.after_upload = self.after_upload, None
                    await asyncio.to_thread(action)
            return reply

        self.client._async._transport.call = spy

    def step(self, share=0.02):
        """Returns the new version."""
        for parameter in self.model.parameters():
            parameter.data[torch.rand(parameter.shape, generator=self._random) < share] *= -1
        self.sent = 0
        number = self.client.publish(self.model)
        self.history[number] = AutoModelForCausalLM.from_pretrained(self._source)
        self.history[number].load_state_dict(self.model.state_dict())
        return number

    def folder(self, number):
        [folder] = self.graph.state_dir.glob(f"*/default/v{number:06d}")
        return folder

    def is_patched(self, number):
        return (self.folder(number) / "patched.json").exists()

    def assert_served(self, number, **options):
        [group] = self.client.generate([ids(20)], n=2, max_tokens=4, **options)
        assert_true_to(self.history[number], group, unlike=self.history.get(number - 1))


@pytest.fixture
def start(micro):
    def deploy(replicas=1, **config):
        pools = [pool("cpu", replicas=replicas)]
        return memory.deploy(model=micro.source, dtype="float32", pools=pools, **config)

    return deploy


@pytest.mark.parametrize("transport", ["handle", "http"])
def test_a_step_sends_and_stores_a_small_part_and_every_version_is_exact(micro, start, transport):
    with start(whole_copy_every=3) as graph:
        trainer = Trainer(micro, graph, transport)
        for number in range(1, 6):
            assert trainer.step() == number
            trainer.assert_served(number)
            files = [file.stat() for file in trainer.folder(number).glob("*.[bs]*")]
            stored = sum(file.st_size for file in files if file.st_nlink == 1)
            is_whole = number in (1, 4)
            assert trainer.is_patched(number) != is_whole
            assert trainer.sent == trainer.size if is_whole else stored < trainer.size / 10
            assert is_whole or trainer.sent < trainer.size / 20
        for number in (2, 3, 1):
            trainer.assert_served(number, version=number)
        trainer.client.rollback(3)
        trainer.assert_served(3)
        trainer.assert_served(trainer.step())


def test_a_patched_version_needs_no_other_and_survives_a_restart(micro, start, tmp_path):
    with start(keep_versions=1, resume=True) as graph:
        trainer = Trainer(micro, graph)
        *_, number = (trainer.step() for _ in range(4))
        eventually(lambda: len(trainer.client.versions()) == 1)
        graph.restart()
        trainer.assert_served(number)
        assert [report.verdict for report in trainer.client.verify()] == ["ok"]
        with pytest.raises(OSError):  # It must not open as the earlier weights that it holds.
            AutoModelForCausalLM.from_pretrained(trainer.folder(number))
        command = "from rollgraph.cli import app; app()", "unpack", trainer.folder(number)
        subprocess.run([sys.executable, "-c", *command, tmp_path / "out"], check=True)
        unpacked = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
        for name, tensor in trainer.model.state_dict().items():
            assert torch.equal(unpacked.state_dict()[name], tensor)
        adapter = on_top(trainer.history[number], 0)
        trainer.client.publish(adapter, policy="lora")
        [group] = trainer.client.generate([ids(9)], max_tokens=3, policy="lora")
        assert_true_to(adapter, group)


def test_what_cannot_be_patched_goes_whole(micro, start, monkeypatch):
    with start() as graph:
        trainer = Trainer(micro, graph)
        trainer.step()
        trainer.model.model.norm.weight.data *= 2
        trainer.assert_served(number := trainer.step())
        assert len(list(trainer.folder(number).glob("model-*"))) >= 1 and trainer.is_patched(number)
        trainer.assert_served(number := trainer.step(0.9))
        assert not list(trainer.folder(number).glob("[ce][ha][ar]*"))  # no changes, nothing earlier
        trainer.after_upload = lambda: graph.kill("weights")
        trainer.assert_served(trainer.step())

        def full(*_):
            raise OSError(errno.ENOSPC, "no space left on device")

        monkeypatch.setattr(os, "pwrite", full)
        trainer.assert_served(trainer.step())
        trainer.assert_served(trainer.step())


def test_a_bad_or_damaged_patch_is_never_served(micro, start):
    with start() as graph:
        trainer = Trainer(micro, graph)
        client, weight = trainer.client, trainer.model.model.norm.weight.data
        trainer.step()
        weight[0] = torch.nan
        with pytest.raises(InvalidAdapter, match=r"model\.norm\.weight holds NaN"):
            trainer.step()
        weight[0] = 1
        trainer.assert_served(trainer.step())
        client.sleep()
        [file] = trainer.folder(trainer.step()).glob("changes-*.bin")
        file.write_bytes(file.read_bytes()[:-2] + bytes(2))
        future = client.submit("a")
        eventually(lambda: client.status()["queued"])
        client.wake()
        with pytest.raises(Unavailable, match="does not match its digest"):
            future.result(60)
        trainer.assert_served(trainer.step())


def test_the_budget_counts_shared_files_once_and_spares_what_is_pinned(micro, start):
    size = sum(parameter.numel() for parameter in micro.base.parameters()) * 2
    with start(keep_gb=3.6 * size / 2**30) as graph:
        trainer = Trainer(micro, graph)

        def kept():
            return [version.number for version in trainer.client.versions()]

        for _ in range(4):
            trainer.step()
        assert kept() == [1, 2, 3, 4]
        trainer.client.pin(1)
        for _ in range(4):
            trainer.step(1)
            trainer.model.model.norm.weight.data *= 2
            for parameter in trainer.model.parameters():
                parameter.data *= 1.1
        eventually(lambda: kept()[:1] + kept()[-2:] == [1, 7, 8] and 5 not in kept())


def test_replicas_share_what_the_actor_reads(micro, start):
    with start(replicas=3) as graph:
        graph.wait_for_replicas(3)
        trainer = Trainer(micro, graph)
        for number in (1, 2):
            trainer.step()
            eventually(lambda: {one["base"] for one in graph.replicas()} == {number})  # noqa: B023
            assert graph.instance("weights")._chunks.made == number
