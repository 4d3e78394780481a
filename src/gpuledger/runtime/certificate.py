"""A listener's TLS certificate, which may be renewed while it runs."""

import ssl
from pathlib import Path

from gpuledger.errors import InputError
from gpuledger.runtime.logs import log


class Certificate:
    """Each new connection gets what the files hold then. While they do not match, it gets the last pair that did."""

    def __init__(self, cert_file: str, key_file: str | None, flags: str) -> None:
        """`flags` names the options that gave the files."""
        self._files = cert_file, key_file or cert_file
        try:
            self._loaded, self._current = self._contents(), self._load()
        except OSError as error:
            raise InputError(f"{flags} must be a readable PEM certificate and its key") from error
        self.context = self._current
        self.context.sni_callback = self._choose

    def _contents(self) -> list[bytes]:
        return [Path(file).read_bytes() for file in self._files]

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*self._files, password="")
        return context

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        try:
            if (contents := self._contents()) != self._loaded:
                self._loaded = contents
                self._current = self._load()
                log.info("the certificate was reloaded")
        except OSError as error:
            log.warning(f"the certificate is kept, since the new one cannot be loaded: {error}")
        connection.context = self._current
