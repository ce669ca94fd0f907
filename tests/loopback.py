"""A server on loopback that speaks enough of the Hub's protocol for its real client."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.gated, self.files = {}, {}, set(), {}
        self.blobs, self.requests = {}, []
        self.tamper = lambda name, content: content
        """Changes what is sent, after the length and the hash have been given."""
        self.stalled = None
        """An event. If there is one, a large download sets it and hangs, with no byte sent."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()


def file_facts(name, content):
    """Weights are known by their SHA-256, and small files by the name that git gives them."""
    facts = {"rfilename": name, "size": len(content)}
    if name.endswith(".safetensors"):
        sha256 = hashlib.sha256(content).hexdigest()
        facts["lfs"] = {"sha256": sha256, "size": len(content), "pointerSize": 132}
        content = f"oid sha256:{sha256}".encode()
    return facts | {"blobId": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, content=b"", status=200, headers=(), sent=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and self.server.stalled and len(content) > 100_000:
            self.server.stalled.set()
            self.rfile.read(1)  # Returns when the client has gone.
        elif self.command != "HEAD":
            self.wfile.write(content if sent is None else sent)

    def refuse(self, status, code):
        self.answer({"error": code}, status, {"X-Error-Code": code})

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if (name := self.path.removeprefix("/files/")) in hub.files:
            return self.answer(hub.files[name], sent=hub.tamper(name, hub.files[name]))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/?]+)(\?.*)?", self.path):
            return self.describe(match[1])
        if not (match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)):
            return self.answer({}, 404)
        repo, revision, name = match.groups()
        if repo in hub.gated:
            return self.refuse(403, "GatedRepo")
        if self.is_hidden(repo):
            return self.refuse(401, "RepoNotFound")
        if revision not in ("main", hub.commit(repo)):
            return self.refuse(404, "RevisionNotFound")
        if name not in hub.repos[repo]:
            return self.refuse(404, "EntryNotFound")
        content = hub.repos[repo][name]
        facts = file_facts(name, content)
        etag = facts["lfs"]["sha256"] if "lfs" in facts else facts["blobId"]
        headers = {"X-Repo-Commit": hub.commit(repo), "ETag": etag}
        return self.answer(content, headers=headers, sent=hub.tamper(name, content))

    do_HEAD = do_GET

    def describe(self, repo):
        hub = self.server
        if self.is_hidden(repo):
            return self.refuse(401, "RepoNotFound")
        files = {".gitattributes": b"*.safetensors filter=lfs"} | hub.repos[repo]
        facts = {"id": repo, "private": bool(hub.private.get(repo)), "sha": hub.commit(repo)}
        return self.answer(facts | {"siblings": [file_facts(*file) for file in files.items()]})

    def is_hidden(self, repo):
        hub = self.server
        return repo not in hub.repos or (hub.private.get(repo) and not self.is_owner())

    def is_owner(self):
        return self.headers.get("Authorization") == "Bearer owner"

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.answer()

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.path == "/api/validate-yaml":
            return self.answer({})
        if not self.is_owner():
            return self.answer({"error": "Invalid username or password."}, 401)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo in hub.repos:
                return self.answer({"error": "It exists", "url": f"{hub.url}/{repo}"}, 409)
            hub.repos[repo] = {}
            hub.private[repo] = asked.get("private") or asked.get("visibility") == "private"
            return self.answer({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {p: "lfs" if p.endswith(".safetensors") else "regular" for p in paths}
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            return self.answer({"files": files})
        if self.path.endswith("/objects/batch"):
            objects = [
                blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}}
                for blob in json.loads(body)["objects"]
            ]
            return self.answer({"transfer": "basic", "objects": objects})
        repo = re.fullmatch(r"/api/models/(.+)/commit/main", self.path)[1]
        for line in map(json.loads, body.splitlines()):
            file = line["value"]
            if file.get("parentCommit") not in (None, hub.commit(repo)):
                return self.answer({"error": "A commit has happened since"}, 412)
            if line["key"] == "file":
                hub.repos[repo][file["path"]] = base64.b64decode(file["content"])
            elif line["key"] == "lfsFile":
                hub.repos[repo][file["path"]] = hub.blobs[file["oid"]]
        commit = hub.commit(repo)
        return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})
