"""The keys with which a job's pods know each other. Each function gives the body of a new Secret."""

import base64
import string

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519

from gpuledger.training.flux import CERTIFICATE
from gpuledger.workloads.json_types import Json

PRIVATE_KEY, PUBLIC_KEY = "ssh-privatekey", "ssh-publickey"
# ZeroMQ's Z85 is base 85 with an alphabet of its own.
_TO_Z85 = str.maketrans(
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
)


def ssh_keys() -> Json:
    key = ec.generate_private_key(ec.SECP521R1())
    pem, classic = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    private = key.private_bytes(pem, classic, serialization.NoEncryption())
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return _secret("kubernetes.io/ssh-auth", {PRIVATE_KEY: private, PUBLIC_KEY: public + b"\n"})


def curve_certificate() -> Json:
    """The key is random. One made from the job's UID would be known to all who can read the job."""
    key = x25519.X25519PrivateKey.generate()
    public, secret = (
        base64.b85encode(each).decode().translate(_TO_Z85)
        for each in (key.public_key().public_bytes_raw(), key.private_bytes_raw())
    )
    text = f'metadata\n    name = "flux"\ncurve\n    public-key = "{public}"\n    secret-key = "{secret}"\n'
    return _secret("Opaque", {CERTIFICATE: text.encode()})


def _secret(type_: str, files: dict[str, bytes]) -> Json:
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {"type": type_, "immutable": True, "data": data}
