"""The certificate of the ext_proc port: from a folder, where it may be replaced, or one of our own making."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuledger.errors import InputError


class KeyPair(NamedTuple):
    key: bytes
    chain: bytes


def pair_in(folder: str, known: KeyPair | None = None) -> KeyPair:
    """gRPC would take a key that is not the certificate's, and then fail every handshake."""
    key, chain = Path(folder, "tls.key"), Path(folder, "tls.crt")
    try:
        pair = KeyPair(key.read_bytes(), chain.read_bytes())
        if pair != known:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise InputError(f"{folder} must hold tls.crt and tls.key, a readable PEM certificate and its key") from error
    return pair


def self_signed() -> KeyPair:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpuledger route")])
    start, end = now - timedelta(hours=1), now + timedelta(days=3650)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), start, end)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    chain = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    return KeyPair(key.private_bytes(pem, form, serialization.NoEncryption()), chain)
