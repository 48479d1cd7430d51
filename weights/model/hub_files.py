"""Brings a model's files from the hub into its cache, and makes do with the cache when it must."""

import json
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from rollgraph.process import progress
from weights import private_api

PERCENT_STEP = 5  # Each step of a download is a line of the log.
SMALL_SUFFIXES = (".json", ".txt", ".jinja", ".model")
# What transformers and the engines ask for by name. Some mirrors give no list of the files.
USUAL_FILES = (
    *("generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
    *("quantize_config.json", "hf_quant_config.json"),
)


def metadata_folder(repo: str, revision: str | None, with_code: bool) -> Path:
    """The folder of one commit, with the model's config, tokenizer and processor in it."""
    folder = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
    commit = folder.name
    if not is_there(repo, commit, "config.json"):
        return folder  # the hub is out of reach, so the cache is all that there is
    try:
        listed = hub.list_repo_files(repo, revision=commit)
    except HfHubHTTPError:
        fetch(repo, commit, USUAL_FILES, required=False)
        if with_code:
            _fetch_code(repo, folder)
    else:
        suffixes = (*SMALL_SUFFIXES, ".py") if with_code else SMALL_SUFFIXES
        fetch(repo, commit, [f for f in listed if "/" not in f and f.endswith(suffixes)])
    return folder


def fetch(
    repo: str,
    commit: str,
    files: Iterable[str],
    required: bool = True,
    bar: type[tqdm] | None = None,
) -> None:
    """Downloads those that the cache lacks. Unless they are `required`, the repo may lack them."""

    def download(file: str) -> None:
        try:
            hub.hf_hub_download(repo, file, revision=commit, tqdm_class=bar)
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            if required or not _is_404(error):
                raise

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(download, files))


def fetch_weights(repo: str, commit: str, files: Iterable[str]) -> None:
    """The same for large files, with their progress."""

    def size(file: str) -> int:
        if isinstance(hub.try_to_load_from_cache(repo, file, revision=commit), str):
            return 0
        try:
            return hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=commit)).size or 0
        except Exception:  # The download itself will try again, and say what is wrong.
            return 0

    files = list(files)
    with ThreadPoolExecutor(8) as threads:
        total = sum(threads.map(size, files))
    fetch(repo, commit, files, bar=download_bar(total) if total else None)


def download_bar(total: int) -> type[tqdm]:
    """A bar for the hub's client that draws nothing, and reports on all files together."""
    listener = progress.current()
    lock = threading.Lock()
    done = 0

    def advance(count: float) -> None:
        nonlocal done
        with lock:
            done += int(count)
            percent = min(100, done * 100 // total // PERCENT_STEP * PERCENT_STEP)
            size = tqdm.format_sizeof(total, "B")
            listener.say(f"downloading the weights, {percent}% of {size}")

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
            # A download through Xet has a second bar, for the same bytes on the network.
            self._counts = not (options.get("name") or "").endswith(".transfer")
            self.update(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            if self._counts:
                advance(n or 0)

    return Bar


def etag(repo: str, commit: str, file: str) -> str:
    """For a file of weights, this is its SHA-256. Raises FileNotFoundError if there is none."""
    try:
        return str(hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=commit)).etag)
    except HfHubHTTPError as error:
        if _is_404(error):
            raise FileNotFoundError(file) from error
        raise


def is_there(repo: str, commit: str, file: str) -> bool:
    """Whether the hub answers now, and would give the file."""
    try:
        etag(repo, commit, file)
    except Exception:  # the client passes on the errors of whichever HTTP library it uses
        return False
    return True


def refusal(name: str, error: Exception) -> str | None:
    """What to tell the user, if the hub has the model but will not give it to them."""
    if not isinstance(error, GatedRepoError):
        return None
    return (
        f"model {name!r} is gated: accept its terms on the hub, and set HF_TOKEN, on every "
        "node, to a token of that account"
    )


def _is_404(error: Exception) -> bool:
    """A mirror's 404 lacks the hub's error code, so the client takes it for a failed connection."""
    return any(
        isinstance(one, HfHubHTTPError) and one.response.status_code == 404
        for one in (error, error.__cause__)
    )


def _fetch_code(repo: str, folder: Path) -> None:
    """The modules that the configs name, and those that they import."""
    waiting = set()
    for config in folder.glob("*config.json"):
        classes = json.loads(config.read_bytes()).get("auto_map") or {}
        for entry in classes.values() if isinstance(classes, dict) else classes:
            names = entry if isinstance(entry, list) else [entry]
            # A name with two dashes is in another repo, which transformers fetches itself.
            waiting |= {name.split(".")[0] for name in names if name and "--" not in name}
    fetched = set[str]()
    while waiting := waiting - fetched:
        fetched.add(module := waiting.pop())
        file = hub.hf_hub_download(repo, f"{module}.py", revision=folder.name)
        waiting.update(private_api.relative_imports(file))
