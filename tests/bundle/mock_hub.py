"""A mock Hugging Face Hub on the loopback interface, with the endpoints that uploads and downloads use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.received = {}, {}, b""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_content(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received += body
        if path == "/api/validate-yaml":
            return self.send_content({})
        if path == "/api/repos/create":
            request = json.loads(body)
            if request["organization"] != "lab":
                return self.send_content({"error": "no right to create a model there"}, 403)
            name, is_private = (
                f"lab/{request['name']}",
                request.get("visibility") == "private" or request.get("private"),
            )
            hub.repos.setdefault(name, {"private": bool(is_private), "refs": {}})
            return self.send_content({"url": f"{hub.url}/{name}"})
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?(.*)", path).groups()
        if name not in hub.repos:
            return self.send_content({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        return self.handle_repo(name, hub.repos[name], action, rest, body)

    def handle_repo(self, name, repo, action, rest, body):
        revision, _, file = rest.partition("/")
        refs, commits = repo["refs"], self.server.commits
        sha = refs.get(revision or "main", revision)
        if action in ("", "revision"):
            return self.send_content({"id": name, "private": repo["private"], "sha": sha})
        if action == "refs":
            tags = [{"name": tag, "ref": tag, "targetCommit": refs[tag]} for tag in refs if tag != "main"]
            return self.send_content({"branches": [], "converts": [], "tags": tags})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.send_content(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if action == "commit":
            lines = [*map(json.loads, body.splitlines())]
            added = [line["value"] for line in lines if line["key"] == "file"]
            refs["main"] = new_sha = hashlib.sha1(body).hexdigest()
            commits[new_sha] = commits.get(sha, {}) | {
                file["path"]: base64.b64decode(file["content"]) for file in added
            }
            for line in lines:
                if line["key"] == "deletedFile":
                    del commits[new_sha][line["value"]["path"]]
            return self.send_content({"commitUrl": f"{self.server.url}/{name}/commit/{new_sha}", "commitOid": new_sha})
        if action == "tag":
            refs.setdefault(json.loads(body)["tag"], sha)
            return self.send_content({})
        if action == "tree":
            sizes = {path: len(data) for path, data in commits[sha].items()}
            return self.send_content(
                [{"type": "file", "path": path, "size": size, "oid": sha} for path, size in sizes.items()]
            )
        data = commits[sha][file]
        return self.send_content(data, X_Repo_Commit=sha, ETag=hashlib.sha1(data).hexdigest())

    do_GET = do_HEAD = do_POST = handle_request
