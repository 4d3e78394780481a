"""Queries to a Prometheus server, or anything that speaks its HTTP API."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec

from gpuledger.connect.files import STDIN, read_text
from gpuledger.connect.scraping import fetch
from gpuledger.connect.transport import is_valid_url, without_password
from gpuledger.errors import ClusterError, InputError

# So that an answer with thousands of series stays within the limits on time and size.
_POINTS_PER_QUERY = 500
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*[:=]\s*([ -~]*)", re.A)
_NAME = re.compile(r"[a-zA-Z_:][\w:]*", re.A)

T = TypeVar("T")


class Series(NamedTuple):
    labels: dict[str, str]
    # (seconds since 1970, value)
    points: list[tuple[float, float]]


class _Result(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    result: list[_Result] | None = None


class _Reply(msgspec.Struct, Generic[T], rename="camel"):
    status: str
    data: T | None = None
    # VictoriaMetrics' word for a warning that part of its storage did not answer.
    is_partial: bool = False
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    def __init__(
        self,
        url: str,
        *,
        token_file: str | None,
        ca_file: str | None,
        timeout_seconds: float,
        headers: Sequence[str] = (),
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError("--prometheus needs a URL that starts with http:// or https://")
        if not is_valid_url(url) or "?" in url or "#" in url:
            raise InputError(f"--prometheus {without_password(url)} is not a valid address for a server")
        self._url = url.rstrip("/")
        self._headers = {}
        for number, header in enumerate(headers, 1):
            if not (match := _HEADER.fullmatch(header.strip())):
                # Its value may be a secret.
                raise InputError(f"--prometheus-header number {number} is not `NAME: VALUE` on one line, in ASCII")
            self._headers[match[1].lower()] = match[2]
        # VictoriaMetrics otherwise moves a range's times to suit its cache. Prometheus ignores the parameter.
        self._extra = {"nocache": "1"}
        self._token_file = token_file
        self._ca_file = ca_file
        self._timeout_seconds = timeout_seconds
        self.name = f"Prometheus at {without_password(self._url)}"
        # The server's own, such as that part of its storage did not answer.
        self.warnings: dict[str, None] = {}

    def names(self, start: float, end: float) -> list[str]:
        """Of the metrics that may have samples then. Google's managed service takes no pattern for a name."""
        found = self._ask("label/__name__/values", list[str], start=f"{start:.3f}", end=f"{end:.3f}")
        return sorted(filter(_NAME.fullmatch, found or ()))

    def query(self, expression: str, at: float) -> list[Series]:
        return self._series("query", query=expression, time=f"{at:.3f}")

    def query_range(self, expression: str, start: float, step: float, points: int) -> list[Series]:
        """A series may come in several pieces."""
        found = []
        # Prometheus counts in milliseconds. The rounding must not cost the last point, or shift the later ones.
        sent = round(step, 3)
        for first in range(0, points, _POINTS_PER_QUERY):
            begin, count = start + first * step, min(_POINTS_PER_QUERY, points - first)
            times = {"start": f"{begin:.3f}", "end": f"{begin + (count - 0.5) * sent:.3f}", "step": f"{sent:.3f}"}
            found += [
                Series(labels, [(begin + (at - begin) / sent * step, value) for at, value in values])
                for labels, values in self._series("query_range", query=expression, **times)
            ]
        return found

    def _series(self, endpoint: str, **parameters: str) -> list[Series]:
        data = self._ask(endpoint, _Data, **parameters)
        try:
            return [
                Series(each.metric, [(at, float(value)) for at, value in ([each.value] if each.value else each.values)])
                for each in (data and data.result) or ()
            ]
        except ValueError:
            raise ClusterError(f"{self.name} answered with a value that is not a number") from None

    def _ask(self, endpoint: str, kind: type[T], **parameters: str) -> T | None:
        url = f"{self._url}/api/v1/{endpoint}?{urlencode(parameters | self._extra)}"
        try:
            status, body = fetch(
                url,
                seconds=self._timeout_seconds,
                ca_file=self._ca_file,
                token=self._token(),
                extra_headers=self._headers,
            )
        except ClusterError as error:
            raise ClusterError(f"cannot read {self.name}: {error}") from None
        if status == 400 and self._extra and b"nocache" in body:
            # A gateway may refuse parameters that it does not know.
            self._extra = {}
            return self._ask(endpoint, kind, **parameters)
        with suppress(msgspec.DecodeError):
            reply = msgspec.json.decode(body, type=_Reply[kind])  # type: ignore[valid-type]
            if reply.status != "success":
                raise ClusterError(f"{self.name} refused a query: {reply.error[:300]}")
            warnings = [*reply.warnings, "its answer is partial"] if reply.is_partial else reply.warnings
            # Prometheus says so of each remote store when it is asked for names. It has the recent ones itself.
            warnings = [each for each in warnings if each != "not implemented"]
            self.warnings |= {f"{self.name} warns: {warning}": None for warning in warnings}
            return reply.data
        hint = "that is not an answer of Prometheus' API"
        if status in (401, 403):
            hint = "check the token, and whether it needs a tenant in --prometheus-header"
        raise ClusterError(f"{self.name} answered {status}; {hint}")

    def _token(self) -> str:
        """Read for each query, because it may rotate."""
        return read_token(self._token_file) if self._token_file else ""


def matcher(label: str, value: str) -> str:
    """`label="value"` for a selector, in which the value stays text. PromQL knows all of JSON's escapes."""
    return f"{label}={msgspec.json.encode(value).decode()}"


def read_token(path: str) -> str:
    if path == STDIN:
        raise InputError("a token is read again for each request, so it cannot come from standard input")
    token = read_text(path).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{path}: it must hold one token, in ASCII")
    return token
