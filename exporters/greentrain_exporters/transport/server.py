"""A small HTTP server for /metrics, which sleeps until it is asked and stops at once."""

from __future__ import annotations

import gzip
import select
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from greentrain.agent.exporting import Warn
from greentrain.settings.export import Address
from greentrain_exporters.metrics.exposition import CONTENT_TYPE

MAX_CONNECTIONS = 16
CLIENT_TIMEOUT_SECONDS = 10.0


class MetricsServer(ThreadingTCPServer):
    """Calls `page` for each scrape, and `served` with the page once Prometheus has been sent it."""

    allow_reuse_address = True
    daemon_threads = True
    timeout = 0

    def __init__(
        self,
        address: Address,
        page: Callable[[], bytes],
        served: Callable[[bytes], None],
        warn: Warn,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__((address.host, address.port), _Handler)
        self.address = Address(*self.socket.getsockname()[:2])
        self.page, self.served, self.warn = page, served, warn
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="metrics", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector, self._woken:
            selector.register(self.socket, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while all(key.fileobj is self.socket for key, _ in selector.select()):
                self.handle_request()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(OSError):  # the client left
                super().finish_request(request, client_address)
        finally:
            self._room.release()

    def close(self) -> None:
        self._waker.close()
        self._thread.join(1.0)
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = CLIENT_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(404, "Metrics are at /metrics")
            return
        try:
            body = page = self.server.page()
        except Exception as error:
            self.server.warn("prometheus", f"A scrape of /metrics failed: {error!r}")
            self.send_error(500, "The metrics could not be built")
            return
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(page, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        gave_up = bool(select.select([self.connection], [], [], 0)[0])  # it has closed its end
        self.wfile.write(body)
        if "X-Prometheus-Scrape-Timeout-Seconds" in self.headers and not gave_up:
            self.server.served(page)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not news."""
