"""Keeps out callers that have no key, and other sites' pages."""

import base64
import binascii
import ipaddress
import secrets

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steerwrap.serving.local.responses import error_response

# The playground loads nothing from elsewhere, whatever its library tries, and no other page may frame it.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """ASGI middleware. The key comes as a bearer token or, from a browser, as the password of basic authentication."""

    def __init__(self, app: ASGIApp, api_key: str | None, body_bytes: int) -> None:
        self.app = app
        self.api_key = api_key
        self.body_bytes = body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # Another site can point its own name at this machine, and its pages would then count as the same origin.
        if self.api_key is None and not is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
            return error_response(403, "Without an API key, this server answers only as localhost.")
        is_own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        is_link = headers.get("sec-fetch-mode") == "navigate"
        if not is_own_origin or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link):
            return error_response(403, "Other sites' pages can't call this server.")
        if self.api_key is not None and not secrets.compare_digest(_key_in(headers), self.api_key.encode()):
            response = error_response(401, "The API key is missing or wrong. In a browser, give it as the password.")
            response.headers["WWW-Authenticate"] = 'Basic realm="steerwrap", charset="UTF-8"'
            return response
        if int(headers.get("content-length", 0)) > self.body_bytes:
            return error_response(413, f"A request's body is limited to {self.body_bytes:,} bytes.")
        return None


def _key_in(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except binascii.Error:
        return b""
