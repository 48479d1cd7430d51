"""Reads the file of `rollgraph serve --config`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rollgraph.errors import InvalidRequest

IMPORT_PATH = "graphs.rollout:build"
# Serve's keys that a graph on one machine either follows, or has no use for.
_TOP_KEYS = {"applications", "http_options", "proxy_location"}
_TOP_KEYS |= {"logging_config", "controller_options"}
_APPLICATION_KEYS = {"name", "import_path", "args"}


@dataclass(frozen=True)
class ConfigFile:
    args: dict[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int = 8000


def read(path: Path) -> ConfigFile:
    """It is a config of Ray Serve with one graph, or only that graph's `args`."""
    try:
        content = _mapping(yaml.safe_load(path.read_bytes()), path, "the file")
    except yaml.YAMLError as error:
        raise InvalidRequest(f"{path} is not YAML: {error}") from None
    if "applications" not in content:
        return ConfigFile(content)
    match content["applications"]:
        case [{"import_path": import_path} as application] if import_path == IMPORT_PATH:
            args = _mapping(application.get("args", {}), path, "args")
        case _:
            raise InvalidRequest(f"{path} must have one application, of {IMPORT_PATH}")
    http = _mapping(content.get("http_options", {}), path, "http_options")
    strays = content.keys() - _TOP_KEYS
    strays |= application.keys() - _APPLICATION_KEYS
    strays |= http.keys() - {"host", "port"}
    if strays:
        raise InvalidRequest(f"{path} has {min(map(str, strays))}, which only `serve run` follows")
    file = ConfigFile(args, **http)
    if not (isinstance(file.host, str) and isinstance(file.port, int) and 0 < file.port < 1 << 16):
        raise InvalidRequest(f"{path}: http_options needs a host name, and a port of 1 to 65535")
    return file


def _mapping(value: object, path: Path, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{path}: {name} must be a mapping of keys to values")
    return value
