"""A replica reports the SHA-256 of the adapter that it got, though it takes a faster digest."""

import hashlib
from pathlib import Path

from tests.support import memory
from weights.adapter import Sealed


def test_verify_finds_one_bit_that_changed_on_the_way_to_a_replica(micro, monkeypatch):
    put, damaged = memory.Runtime.put, []

    def put_damaged(self, value):
        if isinstance(value, Sealed):
            damaged.append(buffer := value.buffer.copy())
            buffer[-4] ^= 1  # the lowest bit of a value, which no logprob shows
            value = value._replace(buffer=buffer)
        return put(self, value)

    adapter = micro.adapter(1)
    with memory.deploy(model=micro.source) as graph:
        client = graph.client
        client.publish(adapter)
        file = Path(client.status()["weights"]["folder"], "default/v000001")
        stored = hashlib.sha256((file / "adapter_model.safetensors").read_bytes()).hexdigest()
        [sound] = client.verify(against=adapter)
        monkeypatch.setattr(memory.Runtime, "put", put_damaged)
        client.publish(adapter)
        [faulty] = client.verify(against=adapter)
        assert [version.digest for version in client.versions()] == [stored, stored]
    assert (sound.verdict, sound.digest) == ("ok", stored)
    assert (faulty.verdict, faulty.digest) == (
        "wrong_weights",
        hashlib.sha256(*damaged).hexdigest(),
    )
