"""Publishes a folder that an HTTP caller names, if it lies inside `adapter_roots`."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from deployments.ingress.gateway import MB, Gateway
from deployments.ingress.responses import Json
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidAdapter, InvalidRequest, UnknownVersion
from rollgraph.export import adapter_folders, checkpoints, values
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY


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
    request = wire.PublishRequest(None, policy, id, metadata, expect_latest, config, tensors)
    await gateway.call(wire.PUBLISH, request)
    return config


async def publish_checkpoint(gateway: Gateway, path: str, param: str) -> int:
    """The same for full weights, or for the adapter that comes with them. Returns the version."""
    folder, checked = await asyncio.to_thread(_confine, gateway.settings, path, param)
    head = wire.NewVersionRequest(None, DEFAULT_POLICY, uuid.uuid4().hex, {"source": path}, None)
    if await asyncio.to_thread(adapter_folders.find, folder):
        config, tensors = await asyncio.to_thread(_read, gateway.settings, path, param)
        request = wire.PublishRequest(**vars(head), config=config, tensors=tensors)
        return await gateway.call(wire.PUBLISH, request)
    weights = await asyncio.to_thread(checkpoints.from_folder, folder, checked)
    return await gateway.sender.send(weights, gateway.call, head)


def available(settings: GraphSettings) -> list[str]:
    """The names of the adapter folders directly under a root."""
    found: set[str] = set()
    for root in settings.adapter_roots:
        with contextlib.suppress(OSError):
            found.update(file.parent.name for file in root.glob("*/adapter_config.json"))
    return sorted(found)


def _read(settings: GraphSettings, path: str, param: str) -> values.Export:
    folder, checked = _confine(settings, path, param)
    inner = adapter_folders.find(folder) or folder
    for file in (checked(inner / name) for name in adapter_folders.FILES):
        if file.exists() and file.stat().st_size > settings.max_adapter_mb * MB:
            raise InvalidAdapter(f"{param}: {file.name} is over max_adapter_mb", param)
    return adapter_folders.read(folder, checked)


def _confine(settings: GraphSettings, path: str, param: str) -> tuple[Path, Callable[[Path], Path]]:
    """The folder, and a check for each file that is read from it, since any may be a link."""

    def checked(candidate: Path, is_folder: bool = False) -> Path:
        try:
            real = Path(os.path.realpath(candidate))
            if not any(real.is_relative_to(root) for root in settings.adapter_roots):
                # Before any other check, so that nothing is learned of what lies outside.
                raise InvalidRequest(
                    f"{param}: {path!r:.300} leads outside the setting adapter_roots", param
                )
            if is_folder and not real.is_dir():
                raise UnknownVersion(f"{param}: there is no folder {path!r:.300}", param)
            if not is_folder and real.exists() and not real.is_file():  # a pipe would block
                raise InvalidAdapter(f"{param}: {real.name} is not a regular file", param)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"{param} cannot be read: {error!s:.300}", param) from None
        return real

    return checked(settings.working_dir / path, is_folder=True), checked
