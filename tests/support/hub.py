"""A model hub on loopback, with one repository that can be pushed to and made to fail."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.constants
import huggingface_hub.utils._http
import pytest

NAME = "owner/model"


class Hub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.failure = None  # A status and its headers, for every request.
        self.cut = None  # The file whose download breaks off.

    def push(self, folder, tag="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs |= {"main": commit, tag: commit}
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        if self.failure:
            return *self.failure, b""
        asked = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)|/api/models/{NAME}(?:/revision/(\w+))?", path)
        if not asked:
            return 404, {"X-Error-Code": "EntryNotFound" if NAME in path else "RepoNotFound"}, b""
        revision = asked[1] or asked[3] or "main"
        if (files := self.commits.get(commit := self.refs.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not asked[2]:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listing).encode()
        if asked[2] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[asked[2]]).hexdigest()}, files[asked[2]]


@contextlib.contextmanager
def serving(cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(path := self.path.partition("?")[0])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and not path.endswith(f"/{hub.cut}"):
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            patch.setattr(huggingface_hub.constants, name, value)
        patch.setenv("HF_ENDPOINT", endpoint)
        patch.setenv("HF_HUB_CACHE", str(cache))
        for module in (huggingface_hub.utils._http, huggingface_hub.file_download):  # They wait between tries.
            patch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
