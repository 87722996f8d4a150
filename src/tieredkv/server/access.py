"""Keeps web pages out of the server, which a browser on the same machine or network can reach.

A page can send a request to any address, and the browser then names the page in `Origin`. A page can also point its own
domain at our address (DNS rebinding), and the browser then names that domain in `Host`. So both headers are checked.
"""

import socket
from collections.abc import Callable, Collection
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tieredkv.server.page import PAGE_FILES, PAGE_HEADER
from tieredkv.server.refusals import ApiError

ANY = "*"
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")  # nobody can register a name under these
_LOOPBACK = [ip_network(each) for each in ("127.0.0.0/8", "::1", "0.0.0.0", "::")]
_PRIVATE = [ip_network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")]
# Of installed programs that are built on a browser. A browser itself sends `null` for a file.
_APP_SCHEMES = {"app", "file", "tauri", "vscode-file", "vscode-webview"}


class AccessMiddleware:
    """Answers 403 unless the `Host` and the `Origin` are local, or among those given, which are in lower case."""

    def __init__(
        self,
        app: ASGIApp,
        hosts: Collection[str],
        origins: Collection[str],
        refuse: Callable[[Request, Exception], Response],
    ) -> None:
        self._app, self._origins, self._refuse = app, origins, refuse
        self._hosts = {"localhost", socket.gethostname().lower(), *hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (reason := self._objection(request := Request(scope))):
            app = self._refuse(request, ApiError(reason, status=403))
        await app(scope, receive, send)

    def _objection(self, request: Request) -> str | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        own_address = request.scope["server"][0]  # the one at which this request arrived
        if host and not self._admits_host(_host_name(host), own_address):
            return f"the host {host[:200]} is not allowed; the server admits one with --allow-host"
        if origin is None or request.scope["path"].startswith(PAGE_FILES):  # a browser asks for a script with an origin
            return None
        if not (self._admits_origin(origin.lower(), host) or self._is_own_page(request)):
            return f"the origin {origin[:200]} is not allowed; the server admits one with --allow-origin"
        return None

    def _admits_host(self, name: str, own_address: str) -> bool:
        if ANY in self._hosts or name in self._hosts or name == own_address:
            return True
        return name.endswith(_LOCAL_DOMAINS) or _is_private(name) or _is_loopback(name)

    def _admits_origin(self, origin: str, host: str) -> bool:
        if ANY in self._origins or origin in self._origins:
            return True
        scheme, separator, authority = origin.partition("://")
        if scheme in ("http", "https") and authority:
            return authority == host or _is_loopback(_host_name(authority))
        return bool(separator) and scheme in _APP_SCHEMES

    def _is_own_page(self, request: Request) -> bool:
        """Behind a proxy that changes `Host` or drops its port, the chat page's origin no longer matches it.

        So the page sends a header of its own. A browser lets a page of another origin do that only after a preflight
        request, which lacks the header and is refused. The origin's name stands in for `Host` against rebinding.
        """
        name = _host_name(request.headers["origin"].lower().partition("://")[2])
        return PAGE_HEADER in request.headers and bool(name) and self._admits_host(name, request.scope["server"][0])


def _host_name(authority: str) -> str:
    """The name or address in `host:port`, without brackets or a final dot. Empty if anything else is there."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return ""
    if parts.netloc != authority or "@" in authority:
        return ""
    return (parts.hostname or "").removesuffix(".")


def _is_loopback(name: str) -> bool:
    try:
        return any(ip_address(name) in network for network in _LOOPBACK)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _is_private(name: str) -> bool:
    try:
        return any(ip_address(name) in network for network in _PRIVATE)
    except ValueError:
        return False
