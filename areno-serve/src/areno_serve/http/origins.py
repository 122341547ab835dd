"""Protection from web pages (CSRF and DNS rebinding), for a server on loopback with no key.

Any page can make a browser send a request there, and can read the reply by pointing its own name
at this machine. The browser then gives that page as the `Origin`, or that name as the `Host`.
"""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from areno_serve.errors import ApiError


@dataclass(frozen=True)
class Origins:
    """These origins and hosts are allowed besides this machine's own. "*" stands for any."""

    origins: Collection[str] = ()
    hosts: Collection[str] = ()
    refuses_others: bool = False

    def check(self, request: web.Request) -> None:
        if not self.refuses_others:
            return
        host = _host_of(f"//{request.headers.get('Host', 'localhost')}")
        if not (
            _is_loopback(host)
            or host == "0.0.0.0"  # a local client reaches loopback by this address too
            or "*" in self.hosts
            or host in (_host_of(f"//{h}") for h in self.hosts)
        ):
            raise ApiError("This host name is not allowed. See --allow-host.", status=403)
        origin = request.headers.get("Origin")
        if not (origin is None or _is_loopback(_host_of(origin)) or self._lists(origin)):
            raise ApiError("This origin is not allowed. See --allow-origin.", status=403)

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        """Returns the headers that let a page of a listed origin read the reply."""
        if not ((origin := request.headers.get("Origin")) and self._lists(origin)):
            return {}
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Headers": asked,
            "Vary": "Origin",
        }

    def _lists(self, origin: str) -> bool:
        return any(each.rstrip("/").lower() in ("*", origin.lower()) for each in self.origins)


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host}".endswith(".localhost")
