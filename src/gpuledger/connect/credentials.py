"""Turn a kubeconfig's user into headers and a TLS context, with Kubernetes' own client library.

No error raised here quotes a credential, and no key outlives the call in a temporary file.
"""

import base64
import math
import os
import ssl
import tempfile
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kubernetes.client import Configuration
from kubernetes.config import ConfigException
from kubernetes.config.exec_provider import ExecProvider
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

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
    # The library's loader would only log a plugin's failure, and go on as an anonymous user.
    if (plugin := user.pop("exec", None)) and "token" not in user:
        given, good_until = _run_plugin(plugin, target.cluster)
        user |= given

    tls, token = _load(target.cluster, user)
    headers = [("Authorization", token.strip())] if token else []
    headers += [(f"Impersonate-{h}", str(user[key])) for key, h in (("as", "User"), ("as-uid", "Uid")) if key in user]
    headers += [("Impersonate-Group", str(group)) for group in user.get("as-groups", ())]
    for key, values in (user.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(str(key), safe='')}", str(value)) for value in values]
    if not all(value.isascii() and value.isprintable() for _, value in headers):
        raise InputError("the kubeconfig's token or impersonated name holds characters that HTTP cannot carry")
    return Access(tls, headers, good_until)


def _load(cluster: dict[str, Any], user: dict[str, Any]) -> tuple[ssl.SSLContext, str]:
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it" if user else None}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }
    loaded = Configuration()
    # Python's ssl module takes a key only from a file.
    with tempfile.TemporaryDirectory(dir=_MEMORY_DISK if os.access(_MEMORY_DISK, os.W_OK) else None) as folder:
        try:
            KubeConfigLoader(config, temp_file_path=folder).load_and_set(loaded)
            tls = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
            if loaded.cert_file:
                tls.load_cert_chain(loaded.cert_file, loaded.key_file, password="")
        except ConfigException as error:
            raise InputError(f"the kubeconfig cannot be used: {error}") from None
        except (OSError, ValueError, TypeError):
            raise InputError("a certificate or key of the kubeconfig is not valid, unencrypted PEM") from None
    # Python 3.13 refuses the authority certificates of many clusters, which kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not loaded.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls, loaded.api_key.get("BearerToken") or loaded.api_key.get("authorization") or ""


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


def _run_plugin(plugin: dict[str, Any], cluster: dict[str, Any]) -> tuple[dict[str, str], float]:
    name = f"the credential plugin {plugin['command']}"
    plugin = plugin | {"args": [str(each) for each in plugin.get("args") or ()]}
    try:
        status = ExecProvider(ConfigNode("exec", plugin), None, ConfigNode("cluster", cluster)).run()
        given = {"token": status["token"]} if status.get("token") else {}
        if status.get("clientCertificateData") or not given:
            for key, source in (("certificate", "clientCertificateData"), ("key", "clientKeyData")):
                given[f"client-{key}-data"] = base64.b64encode(status[source].encode()).decode()
        expiry = status.get("expirationTimestamp")
        return given, datetime.fromisoformat(expiry).timestamp() - _EXPIRY_MARGIN_SECONDS if expiry else math.inf
    except OSError as error:
        hint = " ".join(str(plugin.get("installHint") or "").split())
        raise ClusterError(f"{name} could not be run: {error.strerror}. {hint}".strip()) from None
    except ConfigException as error:
        raise ClusterError(f"{name} failed: {' '.join(str(error).removeprefix('exec: ').split())}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        # On a terminal, the library turns a plugin's failure into an AttributeError.
        raise ClusterError(f"{name} gave no usable credential") from None
