"""A mock of the Hugging Face hub on the loopback interface, for the real client to talk to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import constants, hf_api

LISTING = ""  # the key in `Hub.failures` for listing requests
_LISTING_ROUTE = re.compile("/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()")
_TREE_ROUTE = re.compile("/api/models/([^/]+/[^/]+)/tree/([^/]+)()")
_FILE_ROUTE = re.compile("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """Serves `repos`, {name: {commit: {filename: bytes}}}. The last commit is the main branch.

    `failures` maps a filename, or LISTING, to the (status, headers) of its next responses.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.gated, self.sizes, self.downloads = {}, set(), {}, []
        self.failures, self.tags = {}, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serve_hub(monkeypatch, directory):
    """Yield a Hub that the client uses, with the caches `hub` and `home` under `directory`."""
    hub = Hub()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HEDGELENS_HOME", str(directory / "home"))
    monkeypatch.chdir(directory)
    try:
        yield hub
    finally:
        hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlparse(self.path).path), self.server
        tree_match = _TREE_ROUTE.fullmatch(path)
        match = tree_match or _LISTING_ROUTE.fullmatch(path) or _FILE_ROUTE.fullmatch(path)
        repo, revision, filename = match.groups() if match else (None, None, None)
        if hub.failures.get(filename):
            status, headers = hub.failures[filename].pop(0)
            return self.send_reply(status, headers)
        if repo not in hub.repos:
            return self.send_reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.tags.get(revision, revision)
        if revision in (None, "main"):
            commit = list(hub.repos[repo])[-1]
        files = hub.repos[repo].get(commit)
        if files is None:
            return self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        sizes = {name: hub.sizes.get(name, len(content)) for name, content in files.items()}
        if tree_match:
            tree = [{"type": "file", "path": n, "size": sizes[n], "oid": commit} for n in sizes]
            return self.send_reply(200, {}, json.dumps(tree).encode())
        if filename == LISTING:
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.send_reply(200, {}, json.dumps(info).encode())
        if repo in hub.gated:
            return self.send_reply(401, {"X-Error-Code": "GatedRepo"})
        if filename not in files:
            return self.send_reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and "Range" not in self.headers:
            hub.downloads.append(filename)
        etag = hashlib.sha256(files[filename]).hexdigest()
        return self.send_reply(200, {"ETag": f'"{etag}"', "X-Repo-Commit": commit}, files[filename])

    do_HEAD = do_GET

    def send_reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
