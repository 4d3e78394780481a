"""Queries to a Prometheus server, or anything that speaks its HTTP API."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from gpuledger.connect.files import STDIN, read_text
from gpuledger.connect.scraping import fetch
from gpuledger.connect.transport import is_valid_url, without_password
from gpuledger.errors import ClusterError, InputError

# So that an answer with thousands of series stays within the limits on time and size.
_POINTS_PER_QUERY = 500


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


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    def __init__(self, url: str, *, token_file: str | None, ca_file: str | None, timeout_seconds: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError("--prometheus needs a URL that starts with http:// or https://")
        if not is_valid_url(url) or "?" in url or "#" in url:
            raise InputError(f"--prometheus {without_password(url)} is not a valid address for a server")
        self._url = url.rstrip("/")
        self._token_file = token_file
        self._ca_file = ca_file
        self._timeout_seconds = timeout_seconds
        self.name = f"Prometheus at {without_password(self._url)}"
        # The server's own, such as that part of its storage did not answer.
        self.warnings: dict[str, None] = {}

    def query(self, expression: str, at: float) -> list[Series]:
        return self._ask("query", query=expression, time=f"{at:.3f}")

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
                for labels, values in self._ask("query_range", query=expression, **times)
            ]
        return found

    def _ask(self, endpoint: str, **parameters: str) -> list[Series]:
        url = f"{self._url}/api/v1/{endpoint}?{urlencode(parameters)}"
        try:
            status, body = fetch(url, seconds=self._timeout_seconds, ca_file=self._ca_file, token=self._token())
        except ClusterError as error:
            raise ClusterError(f"cannot read {self.name}: {error}") from None
        with suppress(msgspec.DecodeError, ValueError):
            reply = msgspec.json.decode(body, type=_Reply)
            if reply.status != "success" or reply.data is None:
                raise ClusterError(f"{self.name} refused a query: {reply.error[:300]}")
            self.warnings |= {f"{self.name} warns: {warning}": None for warning in reply.warnings}
            return [
                Series(each.metric, [(at, float(value)) for at, value in ([each.value] if each.value else each.values)])
                for each in reply.data.result or ()
            ]
        hint = "check the token" if status in (401, 403) else "that is not an answer of Prometheus' API"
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
