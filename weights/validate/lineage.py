"""Chooses the base weights that a new adapter runs on: those that it was made on, or none."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cachetools import LRUCache, cachedmethod
from pydantic import TypeAdapter

from rollgraph.errors import InvalidAdapter, RollgraphError, Unavailable, UnknownVersion
from rollgraph.protocol.folders import StoredTensor
from rollgraph.protocol.probe import BASE_NAME, PROBE_KEY, Probe, Sample, plain_name, probe_stored
from rollgraph.protocol.tensors import Array, Buffer
from weights.adapter import CONFIGURED, Base, VersionKey
from weights.disk import with_retries
from weights.model.hub_tensors import HubModel, configured_tensors
from weights.model.info import ModelInfo
from weights.store.versions import VersionStore
from weights.validate.likeness import BaseWeights

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# What mirrors and quantizers add to the name of a model.
_COPY_MARKS = re.compile(
    r"^meta-|([-_.](unsloth|bnb|mlx|hf|awq|gptq|nf4|\d-?bits?|int[48]|fp(8|16|32)|bf16))+$"
)
_PROBE = TypeAdapter(Probe)


class Lineage:
    """Owns what it has read of each base's weights. It is for one thread at a time."""

    def __init__(self, model: ModelInfo, store: VersionStore, has_own_copies: bool) -> None:
        self._model = model
        self._store = store
        self._quantized = model.quantized or has_own_copies
        self._opened = LRUCache[Any, BaseWeights](16)
        self._hub_probes = LRUCache[Any, Probe](64)

    def choose(self, config: Mapping[str, Any], usual: Base) -> Base:
        """The adapter's base. `usual` is the one that it gets if nothing is known."""
        name = str(config.get(BASE_NAME) or "")
        probe = _probe_in(config)
        named = self._stored_as(name)
        if not (probe and self._evidence(probe, CONFIGURED)):
            if named is not None:
                if named not in self._stored():
                    raise InvalidAdapter(
                        f"the adapter was made on {name!r:.300}, whose weights are not stored any "
                        "more, or are damaged: publish them first"
                    )
                return self._stored()[named]
            if name in (self._model.name, self._model.source) or not _HUB_ID.fullmatch(name):
                return usual
            probe = self._hub_probe(name, str(config.get("revision") or "") or None)
            if not self._evidence(probe, CONFIGURED):
                return usual
        if (base := self._first_fit(probe, usual, named)) is None:
            with self._reading():
                tensor = self._weights(CONFIGURED).differences(
                    self._evidence(probe, CONFIGURED), True
                )[0]
            raise InvalidAdapter(
                f"the adapter was made on {name or 'a model'!r:.300}, with other weights than the "
                f"graph's model {self._model.name!r} (see {tensor}) and its stored full versions: "
                "serve that model, or publish its full weights first"
            )
        # A model keeps its first name while it is trained, so that name fits every later base too.
        return base if base != CONFIGURED or probe.direct else usual

    def check_saved(
        self, base: Base, tensors: Mapping[str, Array], tied: Mapping[str, str]
    ) -> None:
        """peft loads the base layers that an adapter's file holds, so they must change nothing."""
        sources = {plain_name(name): plain_name(source) for name, source in tied.items()}
        for name, tensor in tensors.items():
            with self._reading():
                weights = self._weights(base)
                own = plain_name(name)
                own = own if own in weights else sources.get(own, own)
                same = own in weights and weights.holds(own, tensor)
            if not same:
                owner = repr(self._model.name) if base == CONFIGURED else f"version {base.key}"
                raise InvalidAdapter(
                    f"{name} is not a LoRA matrix, nor an unchanged tensor of {owner}: "
                    "to train the embeddings or the head, name them in modules_to_save"
                )

    def _first_fit(self, probe: Probe, usual: Base, named: VersionKey | None) -> Base | None:
        stored = self._stored()
        # The name settles what a quantized model's few plain tensors cannot.
        first = stored[named] if named in stored and stored[named] != usual else usual
        for after_merge in (False, True):
            for base in dict.fromkeys([first, usual, CONFIGURED, *stored.values()]):
                with contextlib.suppress(UnknownVersion), self._reading():  # if it is damaged
                    self._store.servable(self._store.holder(base))
                    samples = self._evidence(probe, base)
                    if samples and not self._weights(base).differences(samples, after_merge):
                        return base
        return None

    def _stored(self) -> dict[VersionKey, Base]:
        return {record.key: record.runs_on for record in self._store.full_versions()}

    def _evidence(self, probe: Probe, base: Base) -> dict[str, Sample]:
        with self._reading():
            samples = self._weights(base).comparable(probe)
        matrices = {name: sample for name, sample in samples.items() if len(sample.shape) > 1}
        # AWQ and its like rescale the norms of the copy that they quantize.
        return matrices if matrices and self._quantized else samples

    def _stored_as(self, name: str) -> VersionKey | None:
        """The version whose folder `name` is, or was."""
        if not (match := re.fullmatch(r"(/[^\0]*)/v(\d{6,12})/?", name)):
            return None
        keys = (VersionKey(policy, int(match[2])) for policy in self._store.policy_names())
        folder = os.path.realpath(name)
        return next((k for k in keys if os.path.realpath(self._store.path(k)) == folder), None)

    @cachedmethod(lambda self: self._hub_probes)
    def _hub_probe(self, name: str, revision: str | None) -> Probe:
        try:
            return probe_stored(HubModel(name, revision).tensors(), direct=False)
        except Exception as error:  # the hub's errors have no one base
            if _family_name(name) == _family_name(self._model.source):
                return Probe({}, direct=False)
            cause = str(error).strip().partition("\n")[0]
            raise InvalidAdapter(
                f"the adapter was made on {name!r:.300}, and the graph's model is "
                f"{self._model.name!r}. Their weights could not be compared ({cause:.200}). If "
                "they are the same, name the graph's model in base_model_name_or_path"
            ) from None

    @cachedmethod(lambda self: self._opened)
    def _weights(self, base: Base) -> BaseWeights:
        if base != CONFIGURED:
            return BaseWeights(self._stored_tensors(base))
        return BaseWeights(with_retries(configured_tensors, self._model))

    def _stored_tensors(self, base: Base) -> dict[str, StoredTensor]:
        manifest = self._store.read_checkpoint(self._store.holder(base)).manifest

        def read(name: str, start: int, end: int) -> Buffer:
            return self._store.read_tensors(self._store.holder(base), [(name, start, end)])

        return {
            t.name: StoredTensor(t.dtype, t.shape, functools.partial(read, t.name))
            for t in manifest.tensors
        }

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RollgraphError:
            raise
        except Exception as error:  # the hub's errors have no one base
            raise Unavailable(
                f"nothing was stored: the weights of {self._model.name!r} cannot be read, to "
                f"check that the adapter was made on them: {error!s:.300}"
            ) from None


def _probe_in(config: Mapping[str, Any]) -> Probe | None:
    if PROBE_KEY not in config:
        return None
    try:
        probe = _PROBE.validate_python(config[PROBE_KEY])
        if not all(len(sample.values) for sample in probe.samples.values()):
            raise ValueError("a sample is empty")
    except ValueError as error:
        raise InvalidAdapter(f"{PROBE_KEY} is not valid: {error!s:.300}") from None
    return probe


def _family_name(name: str) -> str:
    """The same for a model, its mirrors and its quantized copies."""
    return _COPY_MARKS.sub("", name.rpartition("/")[2].lower())
