"""A Hugging Face Hub on the loopback interface: enough of it for the real client to push and download.

Every file is uploaded as a regular one, so the client's LFS and Xet uploads are not exercised.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER = "your-name"
REPO = r"([^/]+/[^/]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> {file name: bytes}
        self.private = set()  # ids
        self.branches = {}  # (id, branch other than main) -> files
        self.requests = []

    def add(self, repo_id, folder):
        self.repos[repo_id] = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    def environment(self, home):
        """For a new process: the client reads these when it is imported. `home` takes its cache."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": "stand-in",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def _commit_id(files):
    return _digest(repr(sorted((name, _digest(data)) for name, data in files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if path == "/api/repos/create":
            return self.create()
        if path in ("/api/validate-yaml", "/api/whoami-v2"):
            return self.reply({"name": USER})
        for pattern, action in (
            (rf"/api/models/{REPO}/preupload/(.+)", self.preupload),
            (rf"/api/models/{REPO}/commit/(.+)", self.commit),
            (rf"/api/models/{REPO}/tree/([^/]+)", self.tree),
            (rf"/api/models/{REPO}/branch/()(.+)", self.branch),
            (rf"/api/models/{REPO}(?:/revision/(.+))?", self.info),
            (rf"/{REPO}/resolve/([^/]+)/(.+)", self.download),
        ):
            if match := re.fullmatch(pattern, path):
                self.repo_id, revision, *rest = match.groups()
                if self.repo_id not in self.server.repos:
                    return self.missing("RepoNotFound")
                self.files = self.files_at(revision or "main")
                return self.missing("RevisionNotFound") if self.files is None else action(*rest)
        return self.missing("EntryNotFound")

    do_GET = do_HEAD = do_POST = handle_request

    @property
    def revision(self):
        return _commit_id(self.files)

    def files_at(self, revision):
        """A branch's files, by its name or its commit. An earlier commit of main gets main's present ones."""
        main = self.server.repos[self.repo_id]
        for (repo_id, branch), files in self.server.branches.items():
            if repo_id == self.repo_id and revision in (branch, _commit_id(files)):
                return files
        return main if revision == "main" or re.fullmatch("[0-9a-f]{40}", revision) else None

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request.get('organization') or USER}/{request['name']}"
        is_private = request.get("private") or request.get("visibility") == "private"
        if is_private and repo_id not in self.server.repos:  # an existing repository stays as it is
            self.server.private.add(repo_id)
        self.server.repos.setdefault(repo_id, {})
        self.reply({"url": f"{self.server.url}/{repo_id}"})

    def branch(self, name):
        self.server.branches.setdefault((self.repo_id, name), dict(self.files))
        self.reply({})

    def preupload(self):
        files = json.loads(self.body)["files"]
        self.reply(
            {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        )

    def commit(self):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        url = f"{self.server.url}/{self.repo_id}/commit/{self.revision}"
        self.reply({"commitUrl": url, "commitOid": self.revision})

    def tree(self):
        files = self.files.items()
        self.reply(
            [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files]
        )

    def info(self):
        about = {"id": self.repo_id, "sha": self.revision, "private": self.repo_id in self.server.private}
        self.reply(about | {"siblings": [{"rfilename": name} for name in self.files]})

    def download(self, name):
        headers = {"X-Repo-Commit": self.revision}
        if name not in self.files:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(self.files[name], 200, headers | {"ETag": f'"{_digest(self.files[name])}"'})

    def missing(self, code):
        self.reply({}, 404, {"X-Error-Code": code})

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
