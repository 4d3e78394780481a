"""Kubernetes' CEL libraries for IP addresses, networks and URLs. Each value is a map of one entry, as in `library`."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from urllib.parse import SplitResult, parse_qs, quote, unquote, urlsplit

Value: TypeAlias = dict[str, str]
Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

_BROADCAST = ipaddress.IPv4Address("255.255.255.255")
_PATH_CHARACTERS = "/$&+,:;=@"


def text_of(value: Value, kind: str) -> str:
    if f"<{kind}>" not in value:
        raise ValueError(f"no such overload: the value is not a {kind}")
    return value[f"<{kind}>"]


def parse_ip(text: str) -> Address:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.scope_id or address.ipv4_mapped):
        raise ValueError(f"{text[:64]!r} has a zone or is IPv4-mapped, which is not allowed")
    return address


def parse_cidr(text: str) -> ipaddress.IPv4Interface | ipaddress.IPv6Interface:
    address, _, bits = text.partition("/")
    if not re.fullmatch(r"0|[1-9]\d{0,2}", bits, re.A):
        raise ValueError(f"{text[:64]!r} is not a network address")
    return ipaddress.ip_interface(f"{parse_ip(address)}/{bits}")


def parse_url(text: str) -> SplitResult:
    """An absolute URL or an absolute path."""
    parts = urlsplit(text)
    is_clean = not re.search(r"[\x00-\x1f\x7f]|^ |^[^?]*%(?![0-9a-fA-F]{2})", text)
    has_host = re.fullmatch(r"(\[[^\]]*\]|[^ \\^`{|}]*?)(:\d*)?", _host(parts)) and re.search(
        r"(^[^:]*|\]|:\d*)$", _host(parts)
    )
    if not (is_clean and has_host and (parts.scheme or text.startswith("/") or text == "*")):
        raise ValueError(f"{text[:64]!r} is not a URL")
    return parts


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _escaped_path(url: SplitResult) -> str:
    if url.scheme and not url.path.startswith("/"):
        return ""
    is_escaped = quote(url.path, safe=f"{_PATH_CHARACTERS}%!'()*[]") == url.path
    return url.path if is_escaped else quote(unquote(url.path), safe=_PATH_CHARACTERS)


def _is_link_local_multicast(address: Address) -> bool:
    first = address.packed
    return first[:3] == b"\xe0\0\0" if address.version == 4 else (first[0], first[1] & 15) == (255, 2)


def _is_global_unicast(address: Address) -> bool:
    """As in Go, private addresses are too."""
    others = address.is_unspecified, address.is_loopback, address.is_multicast, address.is_link_local
    return not any(others) and address != _BROADCAST


def _ip(value: Value | str) -> Address:
    return parse_ip(value if isinstance(value, str) else text_of(value, "ip"))


def _network(value: Value | str) -> Any:
    return parse_cidr(value if isinstance(value, str) else text_of(value, "cidr")).network


def _url(value: Value) -> SplitResult:
    return parse_url(text_of(value, "url"))


def _covers(outer: Value, inner: Value | str) -> bool:
    return bool(_network(outer).version == _network(inner).version and _network(outer).supernet_of(_network(inner)))


def as_text(value: Any) -> Any:
    """Any other value is left to the runtime's own `string`."""
    return value.get("<ip>") or value.get("<cidr>") or value if isinstance(value, dict) else value


def functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "ip(string) map", lambda text: {"<ip>": str(parse_ip(text))}
    yield "::ip.isCanonical(string) bool", lambda text: str(parse_ip(text)) == text
    yield "map.family() int", lambda value: _ip(value).version
    yield "map.isUnspecified() bool", lambda value: _ip(value).is_unspecified
    yield "map.isLoopback() bool", lambda value: _ip(value).is_loopback
    yield "map.isLinkLocalUnicast() bool", lambda value: _ip(value).is_link_local
    yield "map.isLinkLocalMulticast() bool", lambda value: _is_link_local_multicast(_ip(value))
    yield "map.isGlobalUnicast() bool", lambda value: _is_global_unicast(_ip(value))

    yield "cidr(string) map", lambda text: {"<cidr>": str(parse_cidr(text))}
    for other in ("string", "map"):
        yield f"map.containsIP({other}) bool", lambda network, address: _ip(address) in _network(network)
        yield f"map.containsCIDR({other}) bool", _covers
    yield "map.ip() map", lambda value: {"<ip>": text_of(value, "cidr").partition("/")[0]}
    yield "map.masked() map", lambda value: {"<cidr>": str(_network(value))}
    yield "map.prefixLength() int", lambda value: _network(value).prefixlen
    yield "url(string) map", lambda text: {"<url>": parse_url(text).geturl()}
    yield "map.getScheme() string", lambda value: _url(value).scheme
    yield "map.getHost() string", lambda value: _host(_url(value))
    yield "map.getHostname() string", lambda value: re.sub(r":\d*$", "", _host(_url(value))).strip("[]")
    yield "map.getPort() string", lambda value: "".join(re.findall(r":(\d*)$", _host(_url(value))))
    yield "map.getEscapedPath() string", lambda value: _escaped_path(_url(value))
    yield "map.getQuery() map", lambda value: parse_qs(_url(value).query, keep_blank_values=True)
