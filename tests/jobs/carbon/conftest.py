import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from greentrain.carbon.services.clients import SERVICES, ElectricityMaps


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path)
        self.route, self.query = parts.path, dict(parse_qsl(parts.query))
        self.server.requests.append(self)
        status, body, *headers = self.server.answer(self)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Stands in for all three services, so that no test here can reach a real one."""
    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.requests, httpd.answer = [], lambda request: (500, {})
    httpd.handle_error = lambda *arguments: None
    threading.Thread(target=httpd.serve_forever, args=(0.005,), daemon=True).start()
    for service in SERVICES.values():
        monkeypatch.setenv(service.url_variable, f"http://127.0.0.1:{httpd.server_port}")
    watttime = ("WATTTIME_USER", "WATTTIME_PASSWORD", "WATTTIME_TOKEN")
    for name in (*ElectricityMaps.token_variables, *watttime):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield httpd
    httpd.shutdown()
    httpd.server_close()
