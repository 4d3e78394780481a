"""Start and stop the programs of the control plane."""

import json
import secrets
import socket
import subprocess
from contextlib import contextmanager

import trustme
from urllib3.exceptions import HTTPError

from tests.control_plane.admin import Admin, ApiError, wait_for

_GATES = "DRAPartitionableDevices=true,DRAConsumableCapacity=true,DRAExtendedResource=true,DRADeviceTaints=true"
# With device taints on and this version missing, the scheduler silently binds nothing.
_ALPHA_API = "resource.k8s.io/v1alpha3=true"
# With no kubelet to report, the first would call every node lost. The others would evict what a test has placed.
_CONTROLLERS = "*,-node-lifecycle-controller,-taint-eviction-controller,-device-taint-eviction-controller"
_USERS = ("reader-1", "reader-2", "reader-3", "reader-4", "reader-5", "reader-6")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class ControlPlane:
    def __init__(self, programs, folder):
        self.programs = programs
        self.folder = folder
        self.ca = trustme.CA()
        self.ca_file = folder / "ca.pem"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", *_USERS)}
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._processes = {}
        self._unused_users = list(_USERS)

        self.ca.cert_pem.write_to_path(self.ca_file)
        self.ca.issue_cert("127.0.0.1", "api.test").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        self.ca.issue_cert("accounts.test").private_key_pem.write_to_path(folder / "accounts.key")
        groups = {"admin": ",system:masters"}
        lines = [f"{token},{user},{user}{groups.get(user, '')}\n" for user, token in self.tokens.items()]
        (folder / "tokens.csv").write_text("".join(lines))
        self.admin = Admin(self.url, self.ca_file, self.tokens["admin"])
        self.admin_kubeconfig = self.kubeconfig()

    def __enter__(self):
        try:
            self._start_etcd()
            self.start_api_server()
            self.start_scheduler()
            self.start_controller_manager()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._processes)):
            self.kill(name)

    def kubeconfig(self, user=None, *, namespace=None, **cluster):
        """The path of a new kubeconfig. `user` is the entry for the user, which by default is the administrator."""
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)} | cluster
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.tokens["admin"]} if user is None else user}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path

    def user_who_may(self, *, everywhere=(), within=None, verbs=("list", "watch")):
        """A kubeconfig entry for a new user with a real role. `within` maps namespaces to resources."""
        name = self._unused_users.pop()
        rbac = "rbac.authorization.k8s.io"
        for namespace, resources in {None: everywhere, **(within or {})}.items():
            kind = "Role" if namespace else "ClusterRole"
            head = {
                "apiVersion": f"{rbac}/v1",
                "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
            }
            rules = [{"apiGroups": ["*"], "resources": [each], "verbs": list(verbs)} for each in resources]
            binding = {
                "roleRef": {"apiGroup": rbac, "kind": kind, "name": name},
                "subjects": [{"kind": "User", "name": name}],
            }
            self.admin.create(head | {"kind": kind, "rules": rules}, head | {"kind": f"{kind}Binding", **binding})
            for resource in resources[:1]:
                review = {
                    "user": name,
                    "resourceAttributes": {"verb": "list", "resource": resource, "namespace": namespace},
                }
                wait_for(lambda spec=review: self.is_allowed(spec), "the role to take effect")
        return {"token": self.tokens[name]}

    def is_allowed(self, spec):
        return self.admin.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
            "allowed"
        ]

    def kubectl(self, *words):
        return [
            self.programs / "kubectl",
            "--kubeconfig",
            self.admin_kubeconfig,
            "--cache-dir",
            self.folder / "kubectl",
            *words,
        ]

    def _start_etcd(self):
        peer = f"http://127.0.0.1:{free_port()}"
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": self._etcd,
            "advertise-client-urls": self._etcd,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
        }
        self._start("etcd", "etcd", flags)

    def start_api_server(self, name="api", port=None, *, gates=_GATES, apis=_ALPHA_API):
        port, folder = port or self.port, self.folder
        flags = {
            "etcd-servers": self._etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "192.0.2.0/24",
            "tls-cert-file": folder / "server.pem",
            "tls-private-key-file": folder / "server.pem",
            "client-ca-file": self.ca_file,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            "runtime-config": apis,
            # etcd 3.4 cannot serve WatchList.
            "feature-gates": f"{gates},WatchList=false",
        }
        self._start(name, "kube-apiserver", flags)
        admin = Admin(f"https://127.0.0.1:{port}", self.ca_file, self.tokens["admin"])
        wait_for(lambda: self._is_ready(name, admin), "the API server")

    @contextmanager
    def another_api_server(self, **options):
        """A second server on the same etcd, which sees the same cluster. Yields a kubeconfig for it."""
        port = free_port()
        try:
            self.start_api_server("another-api", port, **options)
            yield self.kubeconfig(server=f"https://127.0.0.1:{port}")
        finally:
            if "another-api" in self._processes:
                self.kill("another-api")

    def start_controller_manager(self):
        self._start_client(
            "controllers",
            "kube-controller-manager",
            {"controllers": _CONTROLLERS, "pvclaimbinder-sync-period": "500ms"},
        )

    def start_scheduler(self, flags=None):
        self._start_client("scheduler", "kube-scheduler", flags or {})

    def _start_client(self, name, program, flags):
        flags = {"kubeconfig": self.admin_kubeconfig, "leader-elect": "false", "secure-port": 0} | flags
        self._start(name, program, flags | {"kube-api-qps": 1000, "kube-api-burst": 1000, "feature-gates": _GATES})

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def process(self, name):
        return self._processes[name]

    def log(self, name):
        return self.folder / f"{name}.log"

    def _start(self, name, program, flags):
        with self.log(name).open("wb") as log:
            command = [self.programs / program, *(f"--{flag}={value}" for flag, value in flags.items())]
            self._processes[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _is_ready(self, name, admin):
        for each in ("etcd", name):
            if self._processes[each].poll() is not None:
                raise RuntimeError(f"{each} has exited:\n{self.log(each).read_text()[-2000:]}")
        try:
            return admin.call("GET", "/readyz")
        except (ApiError, HTTPError):
            return False
