"""Says which tensors vLLM is to load as full weights, and which of them it must take."""

from functools import cached_property
from pathlib import Path

from safetensors import safe_open

from deployments.backends.proof import Unproven
from rollgraph.protocol.folders import weights_files
from weights.model.info import ModelInfo
from weights.names import is_in_tower, text_name
from weights.validate.spelling import Spelling

Sources = dict[str, tuple[str, str]]
"""For each name that vLLM is given, the file that holds the tensor, and its name there."""


class Checkpoints:
    """Owns the layout of the configured checkpoint, which vLLM is known to understand."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model

    def sources(self, folder: Path | None) -> Sources:
        """The tensors of `folder`, under the configured names. It may leave out the towers."""
        if folder is None:
            return self._configured
        spelled = {text_name(name): name for name in self._configured}
        given = {spelled.get(text_name(name), name): at for name, at in _tensors(folder).items()}
        if lacking := [name for name in self._needed - given.keys() if not is_in_tower(name)]:
            raise Unproven(f"the weights lack {len(lacking)} tensors, such as {min(lacking)}")
        return self._configured | given

    def require_taken(self, sources: Sources, taken: set[str]) -> None:
        strays = sources.keys() - self._configured.keys()
        due = self._needed | {name for name in strays if not self._is_spare(name)}
        if dropped := due - taken:
            raise Unproven(
                f"vLLM did not apply {len(dropped)} of the {len(due)} tensors, "
                f"such as {min(dropped)}"
            )

    @cached_property
    def _configured(self) -> Sources:
        return _tensors(self._model.folder())

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._model.without_weights(self._model.config()))

    @cached_property
    def _needed(self) -> set[str]:
        """Those that transformers loads, less a tied copy and the towers that never run."""
        groups = self._spelling.by_key(dict.fromkeys(self._configured, ()))
        return {
            name
            for key, names in groups.items()
            if key and self._spelling.tied.get(key) not in groups.keys() - {None}
            for name in names
            if self._model.vision or not is_in_tower(key)
        }

    def _is_spare(self, name: str) -> bool:
        return text_name(name) in self._spelling.tied or self._spelling.is_unused(name)


def _tensors(folder: Path) -> Sources:
    sources: Sources = {}
    for file in weights_files(folder):
        with safe_open(folder / file, "numpy") as opened:
            sources |= {name: (str(folder / file), name) for name in opened.keys()}  # noqa: SIM118
    return sources
