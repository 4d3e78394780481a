"""Turn a kubeconfig's user into headers and a TLS context, as client-go does.

No error raised here quotes a credential, and no key outlives the call in a temporary file.
"""

import base64
import math
import os
import ssl
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from gpuledger.connect.kubeconfig import Target
from gpuledger.errors import ClusterError, InputError

# As often as client-go reads a token file again. The kubelet replaces a token well before it expires.
_TOKEN_FILE_SECONDS = 60
_EXPIRY_MARGIN_SECONDS = 10
_MEMORY_DISK = Path("/dev/shm")


@dataclass(frozen=True)
class Access:
    tls: ssl.SSLContext
    headers: list[tuple[str, str]] = field(repr=False)
    good_until: float


def authenticate(target: Target) -> Access:
    user, good_until = dict(target.user), math.inf
    if not str(target.cluster.get("server")).lower().startswith("https"):
        # As in kubectl, no credentials go over plain HTTP.
        user = {key: value for key, value in user.items() if key.partition("-")[0] == "as"}
    if provider := user.pop("auth-provider", None):
        user["token"] = _provider_token(provider)
    if "tokenFile" in user:
        user["token"], good_until = _read_token(user.pop("tokenFile")), time.time() + _TOKEN_FILE_SECONDS
    if (plugin := user.pop("exec", None)) and "token" not in user:
        given, good_until = _run_plugin(plugin, target.cluster)
        user |= given

    tls, headers = _tls(target.cluster, user), []
    if token := str(user.get("token", "")).strip():
        headers.append(("Authorization", f"Bearer {token}"))
    elif "username" in user and "password" in user:
        login = base64.b64encode(f"{user['username']}:{user['password']}".encode()).decode()
        headers.append(("Authorization", f"Basic {login}"))
    headers += [(f"Impersonate-{h}", str(user[key])) for key, h in (("as", "User"), ("as-uid", "Uid")) if key in user]
    headers += [("Impersonate-Group", str(group)) for group in user.get("as-groups", ())]
    for key, values in (user.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(str(key), safe='')}", str(value)) for value in values]
    if not all(value.isascii() and value.isprintable() for _, value in headers):
        raise InputError("the kubeconfig's token or impersonated name holds characters that HTTP cannot carry")
    return Access(tls, headers, good_until)


def _tls(cluster: dict[str, Any], user: dict[str, Any]) -> ssl.SSLContext:
    try:
        authority = _pem(cluster, "certificate-authority")
        tls = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
        if certificate := _pem(user, "client-certificate"):
            # Python's ssl module takes a key only from a file.
            with tempfile.TemporaryDirectory(dir=_MEMORY_DISK if os.access(_MEMORY_DISK, os.W_OK) else None) as folder:
                (file := Path(folder, "client.pem")).write_bytes(certificate + b"\n" + _pem(user, "client-key"))
                tls.load_cert_chain(file, password="")
    except (OSError, ValueError, TypeError):
        raise InputError("a certificate or key of the kubeconfig is not valid, unencrypted PEM") from None
    # Python 3.13 refuses the authority certificates of many clusters, which kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if cluster.get("insecure-skip-tls-verify") is True:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


def _pem(entry: dict[str, Any], name: str) -> bytes:
    if f"{name}-data" in entry:
        return base64.b64decode(entry[f"{name}-data"])
    try:
        return Path(entry[name]).read_bytes() if name in entry else b""
    except OSError as error:
        raise InputError(f"the kubeconfig cannot be used: {entry[name]}: {error.strerror}") from None


def _read_token(path: str) -> str:
    try:
        token = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ClusterError(f"the token file {path} cannot be read: {error.strerror}") from error
    if not token:
        raise ClusterError(f"the token file {path} is empty")
    return token


def _provider_token(provider: Any) -> str:
    """An OIDC token is not refreshed here: that could use up the refresh token that kubectl has stored."""
    match provider:
        case {"name": "oidc", "config": {"id-token": str(token)}}:
            return token
        case {"name": "oidc"}:
            raise ClusterError("the kubeconfig has no OIDC token yet; run any kubectl command first")
    raise InputError("the kubeconfig has an auth-provider that kubectl has dropped too; use its exec plugin instead")


class _Status(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _Credential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Status


def _run_plugin(plugin: dict[str, Any], cluster: dict[str, Any]) -> tuple[dict[str, str], float]:
    """It has our standard error and, from a terminal, our standard input, so that it can ask the user to log in."""
    name, mode = f"the credential plugin {plugin['command']}", plugin.get("interactiveMode")
    interactive = mode != "Never" and os.isatty(0)
    if mode == "Always" and not interactive:
        raise ClusterError(f"{name} has to ask for input, and standard input is not a terminal")
    try:
        spec = {"interactive": interactive} | (
            {"cluster": _describe(cluster)} if plugin.get("provideClusterInfo") else {}
        )
        info = msgspec.json.encode({"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec})
        settings = {str(each["name"]): str(each["value"]) for each in plugin.get("env") or ()}
        done = subprocess.run(
            [str(each) for each in (plugin["command"], *(plugin.get("args") or ()))],
            env={**os.environ, **settings, "KUBERNETES_EXEC_INFO": info.decode()},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=False,
        )
    except (KeyError, TypeError, ValueError):
        raise InputError(f"the kubeconfig's entry for {name} is malformed") from None
    except OSError as error:
        hint = " ".join(str(plugin.get("installHint") or "").split())
        raise ClusterError(f"{name} could not be run: {error.strerror}. {hint}".strip()) from None
    if done.returncode:
        raise ClusterError(f"{name} failed: process returned {done.returncode}")
    try:
        credential = msgspec.json.decode(done.stdout, type=_Credential)
    except msgspec.DecodeError:
        raise ClusterError(f"{name} gave no usable credential") from None
    status = credential.status
    given = {"token": status.token} if status.token else {}
    if status.client_certificate_data:
        for key, text in (("certificate", status.client_certificate_data), ("key", status.client_key_data)):
            given[f"client-{key}-data"] = base64.b64encode(text.encode()).decode()
    if not given or credential.api_version != plugin.get("apiVersion"):
        raise ClusterError(f"{name} gave no usable credential")
    expiry = status.expiration_timestamp
    return given, expiry.timestamp() - _EXPIRY_MARGIN_SECONDS if expiry else math.inf


def _describe(cluster: dict[str, Any]) -> dict[str, Any]:
    """What a plugin is told of the cluster, if it asks."""
    told = {key: value for key, value in cluster.items() if key not in ("extensions", "certificate-authority")}
    if authority := _pem(cluster, "certificate-authority"):
        told["certificate-authority-data"] = base64.b64encode(authority).decode()
    for each in cluster.get("extensions") or ():
        if each["name"] == "client.authentication.k8s.io/exec":
            told["config"] = each["extension"]
    return told
