"""Stand-ins for the model hub: a filled cache, and a small server."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants, hf_api

COMMIT = "0" * 40


def cached(monkeypatch, cache, kind, name):
    """The cache's folder for a repo's files. The client is then offline, and finds them there."""
    root = cache / "--".join([kind, *name.split("/")])
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text(COMMIT)
    (folder := root / "snapshots" / COMMIT).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


@contextlib.contextmanager
def serving(monkeypatch, cache, folder):
    """A hub on this machine, whose every model has the files in `folder`.

    Set `listing` or `gated` on what it yields. With no listing it is a plain mirror, whose 404s
    have no error code. `downloads` has the files that it sent.
    """
    state = SimpleNamespace(listing=True, gated=False, downloads=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path.partition("?")[0], self.command)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def entry(file):
        path = str(file.relative_to(folder))
        return {"type": "file", "path": path, "size": file.stat().st_size, "oid": COMMIT}

    def answer(path, method):
        if "/tree/" in path:
            listed = [entry(file) for file in folder.rglob("*") if file.is_file()]
            return (200, {}, json.dumps(listed).encode()) if state.listing else (404, {}, b"")
        if path.startswith("/api/models/"):
            return 200, {}, json.dumps({"id": "someone/tiny", "sha": COMMIT}).encode()
        if "/resolve/" not in path:
            return 404, {}, b""
        if state.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        name = path.split("/", 5)[5]
        if not (folder / name).is_file():
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return 404, headers if state.listing else {}, b""
        if method == "GET":
            state.downloads.append(name)
        data = (folder / name).read_bytes()
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}, data

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 32)  # files come side by side
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
