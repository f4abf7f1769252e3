"""Loopback servers: one that follows Grafana's documented HTTP API, and some that misbehave."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

EDITOR, VIEWER = "glsa_editor", "glsa_viewer"
LOGIN_PAGE = "<html><title>Sign in</title><p>A message for visitors</p></html>"


@contextmanager
def serving(answer):
    """Yields a URL. `answer(request, body)` gives a status, a text or JSON value, and headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *headers = answer(self, body)
            text = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            for header in (*headers, ("Content-Length", len(text))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def always(*reply):
    return serving(lambda request, body: reply)


@contextmanager
def stalling(listen=True):
    """Takes connections and never answers."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if listen:
            holder.listen(64)
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def refusing():
    return stalling(listen=False)


class FakeGrafana:
    """Served under /grafana, as behind a proxy."""

    def __init__(self):
        self.folders, self.dashboards, self.annotations = {}, {}, []
        self.sources = [
            {"name": "Cluster", "uid": "abc123", "type": "prometheus"},
            {"name": "Logs", "uid": "def456", "type": "loki"},
        ]

    def __call__(self, request, body):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        url = urlsplit(request.path)
        route = {
            ("GET", "/grafana/api/folders"): self._list_folders,
            ("GET", "/grafana/api/datasources"): lambda _: (200, self.sources),
            ("POST", "/grafana/api/folders"): self._make_folder,
            ("POST", "/grafana/api/dashboards/db"): self._save,
            ("POST", "/grafana/api/annotations"): self._annotate,
        }.get((request.command, url.path))
        if route is None:
            return 404, {"message": "Not found"}
        if token not in (EDITOR, VIEWER):
            return 401, {"message": "Invalid API key"}
        if request.command == "GET":
            return route(parse_qs(url.query))
        return route(json.loads(body)) if token == EDITOR else (403, {"message": "Access denied"})

    def _list_folders(self, query):
        [parent] = query.get("parentUid", [None])
        return 200, [item for item in self.folders.values() if item.get("parentUid") == parent]

    def _make_folder(self, folder):
        if len(folder["uid"]) > 40:
            return 400, {"message": "uid too long, max 40 characters"}
        if folder["uid"] in self.folders:
            return 409, {"message": "a folder with the same uid already exists"}
        self.folders[folder["uid"]] = folder
        return 200, folder

    def _save(self, body):
        dashboard, folder = body["dashboard"], body.get("folderUid", "")
        if dashboard.get("id") is not None:
            return 404, {"message": "Dashboard not found", "status": "not-found"}
        if folder and folder not in self.folders:
            return 400, {"message": "folder not found"}
        uid = dashboard.get("uid") or f"new-{len(self.dashboards)}"
        if uid in self.dashboards and not body.get("overwrite"):
            return 412, {"message": "changed by someone else", "status": "version-mismatch"}
        self.dashboards[uid] = folder, dashboard
        return 200, {"status": "success", "uid": uid, "url": f"/grafana/d/{uid}/slug"}

    def _annotate(self, annotation):
        self.annotations.append(annotation)
        return 200, {"message": "Annotation added", "id": len(self.annotations)}
