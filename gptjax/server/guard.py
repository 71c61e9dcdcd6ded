"""Who may use the server. Any page open in a browser can send requests to 127.0.0.1."""

import ipaddress
import secrets
from collections.abc import Mapping

from gptjax.server.refusal import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_key(headers: Mapping[str, str], key: str | None) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if key and not (
        scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())
    ):
        message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
        raise Refusal(401, message, code="invalid_api_key")


def require_local_name(headers: Mapping[str, str]) -> None:
    """A site can point its own name at 127.0.0.1, and the browser then takes us for that site."""
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name):
        message = "Without an API key, this server answers only as localhost or 127.0.0.1."
        raise Refusal(403, message, code="forbidden_host")


def require_own_page(headers: Mapping[str, str]) -> None:
    """Browsers say where a request comes from. Other clients send neither header."""
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    is_own_origin = origin is None or origin.partition("://")[2] == headers.get("host")
    if site not in (None, "none", "same-origin") or not is_own_origin:
        raise Refusal(403, "This server answers no other site's pages.", code="forbidden_origin")
