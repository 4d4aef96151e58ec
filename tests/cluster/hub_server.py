"""A hub on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        hub.requests.append(self.path)
        if address.path in ("/api/models", "/api/datasets"):
            owner = parse_qs(address.query).get("author", [None])[0]
            return self.reply(200, json.dumps([{"id": repo} for repo in hub.repos if repo.startswith(f"{owner}/")]))
        parts = [part for part in unquote(address.path).split("/") if part not in ("", "api", "models", "datasets")]
        repo, action, name = "/".join(parts[:2]), "".join(parts[2:3]), "/".join(parts[4:])
        if repo not in hub.repos:
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        files = {path.name: path.read_bytes() for path in sorted(hub.repos[repo].iterdir())}
        commit = _digest(b"".join(files.values()))
        if action == "resolve" and repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        if action == "resolve" and name not in files:
            return self.reply(404, "", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "resolve":
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": _digest(files[name])})
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": hub.claimed_sizes.get(name, len(data)), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree))
        return self.reply(200, json.dumps({"id": repo, "sha": commit}))

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        content = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def serve_hub(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repos, hub.requests, hub.gated, hub.claimed_sizes = repos, [], {}, {}
        hub.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
