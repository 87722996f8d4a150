import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.page.browser import SECONDS, Tab, chromium
from tests.server.harness import in_thread
from tests.stream.vocabularies import template_of
from tieredkv.archive.archive import Archive

CHEAP_TO_DRAW = {"viewport": {"width": 800, "height": 500}, "reduced_motion": "reduce"}
HANDBOOK = {
    "depots.md": "The gate code of the Zanzibar depot is 4417.",
    "ferries.md": "The ferry to Mombasa leaves at noon from pier 9.",
}


@pytest.fixture(scope="module")
def browser():
    """Playwright's event loop runs in this thread until it is closed, and no other test could start one."""
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def server():
    """It serves two documents, and its model can think."""
    documents = Archive("1MiB")
    for name, text in HANDBOOK.items():
        documents.add(text, name, skimmed=True)
    documents.close()
    model = {"template": template_of("Qwen-Qwen3-0.6B"), "kind": "bytes-controlled"}
    with in_thread(**model, archive="unlimited", documents=lambda: documents, request_bytes=4 << 20) as running:
        yield running


@pytest.fixture
def visit(browser, server):
    """Opens a tab, as on another machine of the network. Tabs share their storage, and none may throw an error."""
    contexts, errors = [], []

    def opened(url=server.url, **options):
        if options or not contexts:
            contexts.append(browser.new_context(**CHEAP_TO_DRAW | options))
            contexts[-1].set_default_timeout(SECONDS * 1000)
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url.replace("127.0.0.1", "laptop.local"))
        return Tab(page)

    yield opened
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def tab(visit):
    return visit()


@contextmanager
def web_server(respond):
    """A server on loopback, with its `url` and the `paths` that it was asked for. `respond` gives its replies."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            running.paths.append(self.path)
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url, running.paths = f"http://127.0.0.1:{running.server_port}", []
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield running
        finally:
            running.shutdown()


@pytest.fixture
def other_site():
    with web_server(lambda _: (200, {"content-type": "text/html"}, b"<p>Another site")) as running:
        yield running


@pytest.fixture
def proxy(server):
    """It has the server under /llm/, and replaces `Host`, as nginx does by default."""

    def respond(request):
        if not request.path.startswith("/llm/"):
            return 404, {}, b""
        body = request.rfile.read(int(request.headers.get("content-length", 0)))
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        reply = server.http.request(request.command, request.path.removeprefix("/llm"), content=body, headers=headers)
        return reply.status_code, {"content-type": reply.headers["content-type"]}, reply.content

    with web_server(respond) as running:
        yield running
