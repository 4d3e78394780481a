"""Choose the cluster and the user that kubectl would.

Of several files, the first that sets something wins, `current-context` included. Showing the wrong cluster is the
worst mistake that this module could make.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpuledger.errors import InputError, NoClusterError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Target(NamedTuple):
    """The `cluster` and `user` entries of a context, with absolute paths."""

    cluster: dict[str, Any]
    user: dict[str, Any]
    namespace: str

    def __repr__(self) -> str:
        return f"Target({self.cluster.get('server')})"  # The rest may be secret.


def find_target(kubeconfig: str | None, context: str | None, service_account: Path = SERVICE_ACCOUNT) -> Target:
    paths, current, entries = _merged(kubeconfig)
    contexts, name = entries["context"], context or current
    where = os.pathsep.join(map(str, paths))
    choices = f"it has {', '.join(sorted(contexts))}" if contexts else "it has none"
    if not name:
        if target := None if kubeconfig else _own_cluster(service_account):
            return target
        if contexts or kubeconfig:
            raise InputError(f"{where}: no context is current, so choose one with --context; {choices}")
        raise NoClusterError(f"there is no kubeconfig at {where}; give one with --kubeconfig, or use -f FILE or --demo")
    if name not in contexts:
        raise InputError(f"{where}: there is no context {name}; {choices}")
    cluster = entries["cluster"].get(str(contexts[name].get("cluster")), {})
    if not isinstance(cluster.get("server"), str):
        raise InputError(f"{where}: context {name} names no cluster that has a server")
    user = entries["user"].get(str(contexts[name].get("user")), {})
    return Target(cluster, user, str(contexts[name].get("namespace") or "default"))


def current_context(kubeconfig: str | None) -> str:
    return _merged(kubeconfig)[1]


def context_names(kubeconfig: str | None) -> list[str]:
    paths, _, entries = _merged(kubeconfig)
    if not entries["context"]:
        raise InputError(f"{', '.join(map(str, paths))}: there is no context")
    return sorted(entries["context"])


def _merged(kubeconfig: str | None) -> tuple[list[Path], str, dict[str, dict[str, dict[str, Any]]]]:
    """The files, the current context, and each section's entries by name."""
    listed = os.environ.get("KUBECONFIG") or str(Path("~/.kube/config"))
    paths = [Path(each).expanduser() for each in ([kubeconfig] if kubeconfig else listed.split(os.pathsep)) if each]
    current = ""
    entries: dict[str, dict[str, dict[str, Any]]] = {"cluster": {}, "user": {}, "context": {}}
    for path in paths:
        if kubeconfig or path.exists():
            config = _read(path)
            current = current or str(config.get("current-context") or "")
            for section, known in entries.items():
                entries[section] = _section(config, section, path) | known

    return paths, current, entries


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a credential.
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{path}: {f'line {mark.line + 1}: ' if mark else ''}it is not valid YAML") from None
    if not isinstance(config, dict) or config.get("kind", "Config") != "Config":
        raise InputError(f"{path}: it is not a kubeconfig; a dump of a cluster goes after -f")
    return config


def _section(config: dict[str, Any], section: str, path: Path) -> dict[str, dict[str, Any]]:
    """Relative paths are relative to the file that they stand in."""
    folder = path.absolute().parent
    try:
        entries = {str(each["name"]): dict(each.get(section) or {}) for each in config.get(f"{section}s") or []}
        for entry in entries.values():
            for name in [name for name, value in entry.items() if value in (None, "")]:
                del entry[name]
            entry.update({name: str(folder / entry[name]) for name in _PATH_FIELDS if name in entry})
            if "exec" in entry and Path(command := entry["exec"]["command"]).name != command:
                entry["exec"] = entry["exec"] | {"command": str(folder / command)}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path}: its list of {section}s is malformed") from None
    return entries


def _own_cluster(service_account: Path) -> Target | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    token, namespace = service_account / "token", service_account / "namespace"
    if not (host and port and token.is_file()):
        return None
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Target(
        {"server": server, "certificate-authority": str(service_account / "ca.crt")},
        {"tokenFile": str(token)},
        namespace.read_text().strip() if namespace.is_file() else "default",
    )
