"""Who may use the server. Hosts and origins are only ever sent as headers, to a server on loopback."""

import socket

import pytest

from tests.server.harness import in_thread
from tests.server.test_routes import POSTS, refused
from tieredkv.cli.serve import _bound
from tieredkv.errors import InputError


@pytest.fixture(scope="module")
def server():
    with in_thread() as running:
        yield running


@pytest.mark.parametrize("header", [{"host": "site.example"}, {"origin": "https://site.example"}, {"origin": "null"}])
def test_a_web_page_is_refused_on_every_route_in_the_protocols_form(server, header):
    for path, body in POSTS.items():
        reply = server.http.post(path, json={"model": "tiny"} | body, headers=header | {"content-type": "text/plain"})
        assert f"--allow-{next(iter(header))}" in refused(reply, 403)
        assert "access-control-allow-origin" not in reply.headers
    for path in ("/", "/health", "/metrics", "/v1/models", "/api/tags", "/v1/responses/resp_1", "/none"):
        for method in ("GET", "DELETE", "OPTIONS"):
            refused(server.http.request(method, path, headers=header), 403)
    assert server.metric("prompt_tokens_total") == 0


def test_only_local_hosts_are_admitted(server):
    local = ["localhost", "LocalHost.:8000", "127.0.0.2:1", "[::1]:8000", "0.0.0.0:8000", "192.168.1.20", "[fd00::1]"]
    local += ["host.docker.internal:8000", "laptop.local", "app.localhost", socket.gethostname()]
    foreign = ["localhost.site.example", "127.0.0.1.site.example", "notlocalhost", "203.0.113.7", "[2001:db8::1]"]
    foreign += ["site.example@localhost", "localhost/a", "site.example#.local", "[::1", ":8000"]
    statuses = {host: server.http.get("/health", headers={"host": host}).status_code for host in local + foreign}
    assert statuses == dict.fromkeys(local, 200) | dict.fromkeys(foreign, 403)


def test_only_local_origins_are_admitted_and_may_read_the_reply(server):
    local = [server.url, "http://localhost:3000", "https://[::1]", "http://tauri.localhost", "app://obsidian.md"]
    local += ["vscode-webview://1a2b", "file://"]
    foreign = ["", "app", "http://localhost.site.example", "http://192.168.1.20", "http://laptop.local", "http://"]
    foreign += ["chrome-extension://abc", "ftp://localhost", "http://localhost@site.example"]
    for origin in local + foreign:
        asking = {"origin": origin, "access-control-request-method": "POST"}
        for reply in (server.http.options("/api/chat", headers=asking), server.http.get("/", headers=asking)):
            expected = (200, origin) if origin in local else (403, None)
            assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == expected
    own = {"host": "laptop.local:8000", "origin": "http://laptop.local:8000"}
    assert server.http.get("/", headers=own).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_a_public_address_needs_a_key_or_the_word_that_there_is_none(command, monkeypatch, host):
    def bind(*_):
        raise OSError(0, "it got as far as binding")

    monkeypatch.setattr(socket.socket, "bind", bind)
    done = command("serve", "--host", host)
    assert done.code == 1 and "--api-key, or --no-key" in done.err
    for options in (["--no-key"], ["--api-key", "sesame"]):
        assert "cannot listen" in command("serve", "--host", host, *options).err


def test_a_port_is_taken_while_its_server_loads_the_model():
    with _bound("127.0.0.1", 0) as first, pytest.raises(InputError, match="cannot listen"):
        _bound("127.0.0.1", first.getsockname()[1]).close()


def test_windows_is_asked_for_a_port_that_nobody_shares(monkeypatch):
    options = []
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", -5, raising=False)
    monkeypatch.setattr(socket.socket, "setsockopt", lambda _, level, option, value: options.append(option))
    _bound("127.0.0.1", 0).close()
    assert options == [-5]
