"""What all HTTP requests share: proxies, and plain words for what went wrong."""

import ipaddress
import re
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import requests.utils
import urllib3
from urllib3.exceptions import MaxRetryError, NewConnectionError, ProxyError, SSLError

from gpuledger.errors import InputError


def pools_for(url: str, proxy_url: str | None, options: dict[str, Any]) -> urllib3.PoolManager:
    proxy = str(proxy_url or _proxy_from_environment(url) or "")
    if not proxy:
        return urllib3.PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme in ("socks5", "socks5h"):
        from urllib3.contrib.socks import SOCKSProxyManager

        # kubectl leaves it to the proxy to look up the server's name.
        return SOCKSProxyManager(parts._replace(scheme="socks5h").geturl(), **options)
    if parts.scheme not in ("http", "https"):
        raise InputError(f"the proxy {without_password(proxy)} is not an http, https or socks5 URL")
    headers = urllib3.make_headers(proxy_basic_auth=login_in(parts))
    return urllib3.ProxyManager(without_password(parts.geturl()), proxy_headers=headers, **options)


def cause_of(error: BaseException) -> str:
    if isinstance(error, MaxRetryError) and error.reason:
        return cause_of(error.reason)
    if isinstance(error, ProxyError):
        return f"the proxy failed: {cause_of(error.original_error)}"
    if isinstance(error, NewConnectionError):
        return getattr(error.__cause__, "strerror", None) or "no connection could be made"
    if isinstance(error, urllib3.exceptions.TimeoutError):
        return "it did not answer in time"
    if isinstance(error, SSLError):
        return f"TLS failed: {getattr(error.args[0], 'verify_message', None) or error}"
    if isinstance(error, urllib3.exceptions.LocationValueError):
        return "that is not a valid address"
    return "the connection broke" if isinstance(error, urllib3.exceptions.ProtocolError) else str(error)


def _proxy_from_environment(url: str) -> str | None:
    """HTTPS_PROXY and NO_PROXY. As in Go, they never apply to loopback."""
    host = urllib3.util.parse_url(url).host or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback:
            return None
    return requests.utils.get_environ_proxies(url).get(url.partition(":")[0])


def is_valid_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname and parts.port != 0 and urllib3.util.parse_url(url).host)
    except ValueError:
        return False


def login_in(parts: SplitResult) -> str | None:
    """`user:password`, for basic authentication."""
    return unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None


def without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    # An @ in a path or a query stays. In a broken URL it may end a password that has a slash.
    login = re.match(r"[^/?#]*@" if is_valid_url(url) else r"(?s).*@", rest)
    return f"{scheme}://{rest[login.end() if login else 0 :]}"
