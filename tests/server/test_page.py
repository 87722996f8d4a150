"""Serving the chat page. tests/page has the page itself, in a browser."""

import pytest

from tests.server.harness import in_thread

BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
NO_KEY = {"authorization": ""}


@pytest.fixture(scope="module")
def server():
    with in_thread(key="sesame") as running:
        yield running


def test_a_browser_gets_the_page_without_a_key_and_other_clients_get_ollamas_words(server):
    page = server.http.get("/", headers=BROWSER | NO_KEY)
    assert page.headers["content-type"] == "text/html; charset=utf-8" and page.headers["vary"] == "Accept"
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert server.http.get("/page/app.js", headers=NO_KEY).headers["content-type"].startswith("text/javascript")
    assert server.http.get("/").text == "Ollama is running"
    assert server.http.get("/", headers=NO_KEY).status_code == 401
    assert server.http.get("/v1/models", headers=BROWSER | NO_KEY).status_code == 401
    assert server.http.get("/", headers=BROWSER | {"host": "site.example"}).status_code == 403


@pytest.mark.parametrize("path", ["/page/", "/page/none.js", "/page/__init__.py", "/page/%2e%2e/__init__.py"])
def test_only_the_pages_files_are_served(server, path):
    assert server.http.get(path).status_code == 404


def test_the_pages_header_admits_only_an_origin_whose_name_is_an_admitted_host(server):
    statuses = {"https://laptop.local:8443": 200, "https://site.example": 403, "null": 403}
    for origin, status in statuses.items():
        assert server.http.get("/v1/models", headers={"origin": origin, "x-tieredkv-page": "1"}).status_code == status
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-tieredkv-page"}
        assert server.http.options("/v1/chat/completions", headers=asking | {"origin": origin}).status_code == 403
