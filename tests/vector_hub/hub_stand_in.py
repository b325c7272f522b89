"""Enough of the Hub's HTTP interface, on loopback, for the real huggingface_hub client."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import ModelCard

TOKEN = "hf_only_for_tests"


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = self.files(branch) | files, sha
        return sha

    def tags(self):
        data = ModelCard(self.files().get("README.md", b"---\ntags: []\n---").decode()).data
        return [*data.tags, f"base_model:{data.get('base_model_relation')}:{data.base_model}"]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.requests, self.breaks_transfers = {}, {}, 0, False


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.server.requests += 1
        url = urlsplit(self.path)
        self.query, self.body = parse_qs(url.query), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorised = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not authorised:
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        routes = {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": lambda: self.reply({}),
            r"/api/models": self.search,
            r"/upload/(\w+)": self.upload,
            r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(.+))?": self.info,
            r"/api/models/(?P<repo>[^/]+/[^/]+)/branch/(.+)": self.branch,
            r"/api/models/(?P<repo>[^/]+/[^/]+)/preupload/.+": self.preupload,
            r"/api/models/(?P<repo>[^/]+/[^/]+)/commit/(.+)": self.commit,
            r"/(?P<repo>[^/]+/[^/]+)\.git/info/lfs/objects/batch": self.plan_uploads,
            r"/(?P<repo>[^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, handle in routes.items():
            if match := re.fullmatch(pattern, url.path):
                arguments = [unquote(group) for group in match.groups() if group]
                if "repo" in match.groupdict():
                    arguments[0] = self.server.repositories.get(match["repo"])
                    if arguments[0] is None or (arguments[0].private and not authorised):
                        return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return handle(*arguments)
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None, cut=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:cut])

    def create(self):
        request = json.loads(self.body)
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(
            name, Repository(request.get("visibility") == "private" or bool(request.get("private")))
        )
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def search(self):
        wanted = set(self.query["filter"])
        self.reply([{"id": name} for name, repo in self.server.repositories.items() if wanted <= set(repo.tags())])

    def info(self, repo, revision="main"):
        siblings = [{"rfilename": name} for name in repo.files(revision)]
        self.reply({"id": "", "sha": repo.branches[revision], "private": repo.private, "siblings": siblings})

    def branch(self, repo, name):
        repo.branches.setdefault(name, repo.branches["main"])
        self.reply({})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def plan_uploads(self, repo):
        objects = json.loads(self.body)["objects"]
        self.reply(
            {
                "objects": [
                    o | {"actions": {"upload": {"href": f"{self.server.url}/upload/{o['oid']}"}}} for o in objects
                ]
            }
        )

    def upload(self, oid):
        self.server.large_files[oid] = self.body
        self.reply({}, 400 if self.server.breaks_transfers else 200)

    def commit(self, repo, branch):
        header, *lines = (line["value"] for line in map(json.loads, self.body.splitlines()))
        if header.get("parentCommit") not in (None, repo.branches[branch]):
            return self.reply({"error": "A commit has happened since"}, 412)
        files = {
            f["path"]: self.server.large_files[f["oid"]] if "oid" in f else base64.b64decode(f["content"])
            for f in lines
        }
        sha = repo.commit(files, branch)
        return self.reply({"commitOid": sha, "commitUrl": f"{self.server.url}/me/repo/commit/{sha}"})

    def download(self, repo, revision, name):
        sha = repo.branches.get(revision, revision)
        if sha not in repo.commits:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if name not in repo.files(sha):
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        content = repo.files(sha)[name]
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return self.reply(content, headers=headers, cut=0 if self.server.breaks_transfers else None)
