"""Serves the chat page, whose files are in `static`. They hold no secret, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

PAGE_FILES = "/page/"
PAGE_HEADER = "x-tieredkv-page"  # in each request that the page makes to the API
# Not from `mimetypes`, which on Windows can give scripts a type that browsers refuse.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a browser may look up the host of each link in an answer
    "cache-control": "no-cache",
    "vary": "Accept",
}


class PageMiddleware:
    """Answers `/` for a client that asks for HTML, and `/page/NAME`. Other clients at `/` are Ollama's."""

    def __init__(self, app: ASGIApp, request_bytes: int) -> None:
        self._app = app
        self._files: dict[str, tuple[str, str]] = {}
        for file in (files(__name__) / "static").iterdir():
            if media_type := _TYPES.get(PurePath(file.name).suffix):
                self._files[PAGE_FILES + file.name] = file.read_text("utf-8"), media_type
        html, media_type = self._files.pop(PAGE_FILES + "index.html")
        self._files["/"] = html.replace("$request_bytes", str(request_bytes)), media_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") in ("GET", "HEAD") and (path := scope["path"]) in self._files:
            text, media_type = self._files[path]
            if path != "/" or "text/html" in Request(scope).headers.get("accept", "").lower():
                app = Response(text, headers=_HEADERS, media_type=media_type)
        await app(scope, receive, send)
