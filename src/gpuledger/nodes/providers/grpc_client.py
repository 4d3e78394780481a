"""Calls to a provider that serves `externalgrpc`, as Cluster Autoscaler's own configuration file describes it."""

import re
import time
from pathlib import Path
from typing import Any

import grpc
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gpuledger.cluster.coerce import explain
from gpuledger.cluster.times import parse_duration
from gpuledger.connect.files import display_name, read_document, read_text
from gpuledger.errors import ClusterError, InputError
from gpuledger.nodes.provider import RefusedError
from gpuledger.nodes.providers.grpc_messages import MESSAGES, METHODS, SERVICE

# With these the provider may still be at work on the call.
_UNANSWERED = ("DEADLINE_EXCEEDED", "UNAVAILABLE", "CANCELLED", "INTERNAL")
_BUSY = ("UNAVAILABLE", "RESOURCE_EXHAUSTED")
_PAUSE_SECONDS = (0.1, 0.5)
_OPTIONS = (
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.use_local_subchannel_pool", 1),
)


class UnimplementedError(RefusedError):
    """The provider does not offer that call."""


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt `cert` must not turn TLS off."""

    address: str
    key: str | None = None
    cert: str | None = None
    cacert: str | None = None
    grpc_timeout: str | None = None


class GrpcClient:
    def __init__(self, path: str | Path) -> None:
        self._source, data = display_name(path), read_document(path)
        try:
            self._config = config = msgspec.convert(data, _Config)
            self.timeout_seconds = parse_duration(config.grpc_timeout or "5s")
        except (msgspec.ValidationError, ValueError) as error:
            raise InputError(f"{self._source}: {explain(error)}") from error
        if not re.fullmatch(r"(\[[^\s\]]+\]|[^\s:/]+):\d{1,5}", config.address, re.A):
            raise InputError(f"{self._source}: address: {config.address[:80]!r} must be HOST:PORT")
        if not self.timeout_seconds:
            raise InputError(f"{self._source}: grpc_timeout must be above 0")
        if bool(config.cert) != bool(config.key) or (config.cert and not config.cacert):
            raise InputError(f"{self._source}: mutual TLS needs all of cert, key and cacert")
        self._channel: Any = self._connect()

    def ask(self, method: str, **fields: object) -> Any:
        """A call that changes nothing. A pass makes many and needs them all, so one that is turned away is repeated."""
        for pause in _PAUSE_SECONDS:
            try:
                return self.call(method, **fields)
            except ClusterError as error:
                if not (isinstance(cause := error.__cause__, grpc.RpcError) and cause.code().name in _BUSY):
                    raise
            time.sleep(pause)
        return self.call(method, **fields)

    def call(self, method: str, **fields: object) -> Any:
        request, answer = (MESSAGES[name] for name in METHODS[method])
        self._channel = self._channel or self._connect()
        send = self._channel.unary_unary(f"/{SERVICE}/{method}", request.SerializeToString, answer.FromString)
        try:
            return send(request(**fields), timeout=self.timeout_seconds)
        except grpc.RpcError as error:
            code, details = error.code().name, " ".join((error.details() or "").split())[:300]
            message = f"{method} at {self._config.address} ended with {code}: {details}"
            if code == "UNAVAILABLE":
                # The next call reads the certificates again, which may have been renewed.
                self._channel.close()
                self._channel = None
            kind = (
                ClusterError if code in _UNANSWERED else UnimplementedError if code == "UNIMPLEMENTED" else RefusedError
            )
            raise kind(message) from error

    def _connect(self) -> Any:
        config = self._config
        if not config.cacert:
            return grpc.insecure_channel(config.address, _OPTIONS)
        authority, key, certificate = (self._pem(name) for name in ("cacert", "key", "cert"))
        return grpc.secure_channel(config.address, grpc.ssl_channel_credentials(authority, key, certificate), _OPTIONS)

    def _pem(self, name: str) -> bytes | None:
        """gRPC would report a bad one only as a connection that fails."""
        if not (path := getattr(self._config, name)):
            return None
        data = read_text(path).encode()
        try:
            load_pem_private_key(data, None) if name == "key" else x509.load_pem_x509_certificates(data)
        except (ValueError, TypeError) as error:
            wanted = "an unencrypted PEM key" if name == "key" else "a PEM certificate"
            raise InputError(f"{self._source}: {name}: {path} is not {wanted}") from error
        return data
