"""A repository as the hub's client leaves it in its cache, for files that cannot be downloaded."""

from huggingface_hub import constants

COMMIT = "0" * 40


def cached(monkeypatch, cache, kind, name):
    """The folder for its files. The client is then offline, and finds them there."""
    root = cache / "--".join([kind, *name.split("/")])
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text(COMMIT)
    (folder := root / "snapshots" / COMMIT).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder
