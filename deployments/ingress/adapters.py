"""Publishes a folder that an HTTP caller names, if it lies inside `adapter_roots`."""

import asyncio
import contextlib
import os
import uuid
from pathlib import Path

from deployments.ingress.gateway import MB, Gateway
from deployments.ingress.responses import Json
from deployments.settings import IngressSettings
from rollgraph import _adapters, _wire
from rollgraph._options import DEFAULT_POLICY
from rollgraph.errors import InvalidAdapter, InvalidRequest, UnknownVersion


async def publish_folder(
    gateway: Gateway,
    path: str,
    param: str,
    metadata: Json,
    policy: str = DEFAULT_POLICY,
    expect_latest: int | None = None,
) -> Json:
    """Returns the adapter's config. Its bytes are copied, so the caller may delete the folder."""
    config, tensors = await asyncio.to_thread(_read, gateway.settings, path, param)
    metadata = {"source": path, **metadata}
    id = uuid.uuid4().hex
    request = _wire.PublishRequest(None, policy, id, metadata, expect_latest, config, tensors)
    await gateway.call(_wire.PUBLISH, request)
    return config


def available(settings: IngressSettings) -> list[str]:
    """The names of the adapter folders directly under a root."""
    found: set[str] = set()
    for root in settings.adapter_roots:
        with contextlib.suppress(OSError):
            found.update(file.parent.name for file in root.glob("*/adapter_config.json"))
    return sorted(found)


def _read(settings: IngressSettings, path: str, param: str) -> _adapters.Export:
    def inside(candidate: Path) -> Path:
        real = Path(os.path.realpath(candidate))
        if not any(real.is_relative_to(root) for root in settings.adapter_roots):
            # Before any other check, so that nothing is learned of what lies outside.
            raise InvalidRequest(
                f"{param}: {path!r:.300} leads outside the setting adapter_roots",
                param,
            )
        return real

    try:
        folder = inside(settings.base / path)
        if not folder.is_dir():
            raise UnknownVersion(f"{param}: there is no folder {path!r:.300}", param)
        for file in (inside(folder / name) for name in _adapters.FILES):  # each may be a link
            if file.exists() and not file.is_file():  # a pipe would block for ever
                raise InvalidAdapter(f"{param}: {file.name} is not a regular file", param)
            if file.exists() and file.stat().st_size > settings.limits.max_adapter_mb * MB:
                raise InvalidAdapter(f"{param}: {file.name} is over max_adapter_mb", param)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{param} cannot be read: {error!s:.300}", param) from None
    return _adapters.export(folder)
