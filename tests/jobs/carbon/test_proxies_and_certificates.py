"""Every HTTP client, behind a proxy or a private authority. All servers are on loopback."""

import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from greentrain.carbon.sources import open_intensity
from greentrain.core.io import http
from greentrain.settings import Settings
from greentrain_exporters.transport.gateway import Gateway
from greentrain_exporters.transport.grafana import Grafana
from tests.jobs.exporters import remotes
from tests.tools import need_program, wait_until

CLIENTS = {
    "service": lambda url: http.request("GET", url, {}),
    "gateway": lambda url: Gateway(url).replace_group({}, b""),
    "grafana": lambda url: Grafana(url, "token").annotate(0, "", []),
}
BUNDLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


@pytest.fixture(params=CLIENTS)
def ask(request, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", *BUNDLES):
        monkeypatch.delenv(name.lower(), raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return CLIENTS[request.param]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "own.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    command = [need_program("openssl"), *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command, *files], check=True, capture_output=True)
    return path


@contextmanager
def answering(status, certificate=None):
    """Yields the host and port of a server or proxy that gives every request this status."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b'{"id": 1}' * (status == 200 and self.command == "POST")
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_CONNECT = respond

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def failure(ask, url):
    with pytest.raises(http.RemoteError) as caught:
        ask(url)
    return caught.value


def test_a_private_authority_is_trusted_through_any_usual_variable(ask, certificate, monkeypatch):
    with answering(200, certificate) as address, answering(403) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy}")  # which loopback must pass by
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/no/such/file")
        assert "set REQUESTS_CA_BUNDLE or SSL_CERT_FILE" in str(failure(ask, f"https://{address}"))
        for variable in BUNDLES:
            monkeypatch.setenv(variable, str(certificate))
            ask(f"https://{address}")
            monkeypatch.delenv(variable)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("status", "fix"), [(403, "let far.invalid through"), (407, "its login")])
def test_a_proxys_refusal_is_named_as_the_proxys(ask, scheme, status, fix, monkeypatch):
    with answering(status) as proxy:
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:s3cr3t@{proxy}/")
        text = str(failure(ask, f"{scheme}://far.invalid"))
    assert f"refused by the proxy {proxy} (HTTP {status})" in text
    assert fix in text and "s3cr3t" not in text


def test_a_servers_own_refusal_is_not_the_proxys(ask, monkeypatch):
    with answering(403) as address, remotes.always(403, {"message": "no"}) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        for url in (f"http://{address}", "http://far.invalid"):
            assert "proxy" not in str(failure(ask, url))


def test_a_proxy_that_is_down_is_named(ask, monkeypatch):
    with remotes.refusing() as proxy:
        monkeypatch.setenv("https_proxy", proxy)
        assert f"through the proxy {proxy[7:]} " in str(failure(ask, "https://far.invalid"))


def test_a_proxys_refusal_stops_no_run(monkeypatch):
    monkeypatch.setenv("NESO_API_URL", "https://far.invalid")
    told = []
    with answering(403) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy}")
        source = open_intensity(Settings.parse({"intensity": "neso"}), lambda _, t: told.append(t))
        wait_until(lambda: source.at(0) and "by the proxy" in "".join(told), "the warning")
        source.close()
    assert source.at(0).place == "United Kingdom"


def test_every_way_to_write_loopback():
    own = "LocalHost localhost. a.localhost 127.0.0.2 127.1 0.0.0.0 [::1] [::ffff:127.0.0.1]"
    others = "localhost.invalid 127.0.0.1.invalid 192.0.2.1 [2001:db8::1] [x"
    hosts = f"{own} {others}".split()
    assert [host for host in hosts if http.is_loopback(f"https://{host}:1/")] == own.split()
