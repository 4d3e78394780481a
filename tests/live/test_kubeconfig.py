"""Every way to log in, against the real API server."""

import base64
import json
import os
import pty
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpuledger.connect.client import Client
from gpuledger.connect.credentials import authenticate
from gpuledger.connect.kubeconfig import find_target
from tests import builders as b
from tests.control_plane.processes import free_port
from tests.control_plane.relay import tunnel

# Gives each of its arguments in turn as the credential's status.
PLUGIN = """
import json, os, pathlib, sys
runs = pathlib.Path(os.environ["RUNS"])
statuses = sys.argv[1:]
with runs.open("a") as file:
    file.write("x")
status = json.loads(statuses[min(len(runs.read_text()), len(statuses)) - 1])
version = json.loads(os.environ["KUBERNETES_EXEC_INFO"])["apiVersion"]
print(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
"""


@pytest.fixture(scope="module", autouse=True)
def _one_gpu(plane):
    plane.admin.wipe()
    plane.admin.create(b.node(units={b.GPU: 1}))


@pytest.fixture
def works(live):
    return lambda kubeconfig: live("report", kubeconfig=kubeconfig)["totals"]["gpus"] == 1


@pytest.fixture
def fails(run, plane):
    def check(kubeconfig, status, cause, *words):
        result = run("report", "--kubeconfig", kubeconfig, *words)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)
        assert cause in result.stderr
        assert plane.tokens["admin"] not in result.stderr

    return check


@pytest.fixture
def plugin(tmp_path):
    def user(*statuses, version="v1"):
        command = {"command": sys.executable, "args": ["-c", PLUGIN, *map(json.dumps, statuses)]}
        env = [{"name": "RUNS", "value": str(tmp_path / "runs")}]
        return {"exec": {"apiVersion": f"client.authentication.k8s.io/{version}", "env": env, **command}}

    user.runs = lambda: len((tmp_path / "runs").read_text())
    return user


@pytest.fixture
def certificate(plane):
    """(certificate, key) as PEM, for a member of system:masters."""
    issued = plane.ca.issue_cert("client.test", common_name="someone", organization_name="system:masters")
    return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()


def encoded(data):
    return base64.b64encode(data).decode()


def test_a_client_certificate_leaves_no_key_behind(plane, works, certificate, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(Path("/dev/shm").glob("*"))
    user = {"client-certificate-data": encoded(certificate[0]), "client-key-data": encoded(certificate[1])}
    assert works(plane.kubeconfig(user, **{"certificate-authority-data": encoded(plane.ca_file.read_bytes())}))
    assert (list(tmp_path.iterdir()), set(Path("/dev/shm").glob("*"))) == ([], before)


def test_paths_are_relative_to_their_kubeconfig(plane, works, certificate):
    (plane.folder / "client.pem").write_bytes(b"".join(certificate))
    (plane.folder / "token").write_text(plane.tokens["admin"] + "\n")
    assert works(plane.kubeconfig({"client-certificate": "client.pem", "client-key": "client.pem"}))
    assert works(plane.kubeconfig({"tokenFile": "token"}, **{"certificate-authority": "ca.pem"}))


def test_several_files_are_merged_with_the_first_winning(plane, run, save, monkeypatch):
    real = json.loads(plane.admin_kubeconfig.read_text())
    other = json.loads(plane.kubeconfig({"token": "wrong"}).read_text()) | {"current-context": "broken"}
    other["contexts"].append({"name": "broken", "context": {"cluster": "test", "user": "nobody"}})
    files = [
        save("", "empty"),
        "absent",
        save(json.dumps(real | {"clusters": None}), "a"),
        save(json.dumps(other), "b"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))
    assert [run("report", *words).exit_code for words in ([], ["--context", "broken"])] == [0, 3]
    assert "there is no context prod; it has broken, test" in run("report", "--context", "prod").stderr


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_an_exec_plugin_runs_once(version, plane, works, plugin):
    assert works(plane.kubeconfig(plugin({"token": plane.tokens["admin"]}, version=version)))
    assert plugin.runs() == 1


def test_an_exec_plugin_can_ask_the_user_to_log_in_while_output_is_piped(plane, plugin):
    user = plugin({"token": plane.tokens["admin"]})
    user["exec"]["args"][1] = f"import sys; print('Code?', file=sys.stderr); assert input() == '42'\n{PLUGIN}"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"42\n")
    command = [sys.executable, "-m", "gpuledger", "report", "-o", "json", "--kubeconfig", plane.kubeconfig(user)]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    os.close(keyboard), os.close(terminal)
    assert (result.stderr, json.loads(result.stdout)["totals"]["gpus"]) == ("Code?\n", 1)


def test_an_exec_plugin_may_give_a_certificate(plane, works, plugin, certificate):
    status = {"clientCertificateData": certificate[0].decode(), "clientKeyData": certificate[1].decode()}
    assert works(plane.kubeconfig(plugin(status)))


@pytest.mark.parametrize("first", ["expired", "rejected"])
def test_an_exec_plugin_is_run_again(first, plane, works, plugin):
    good = {"token": plane.tokens["admin"]}
    stale = good | {"expirationTimestamp": "2020-01-01T00:00:00Z"} if first == "expired" else {"token": "revoked"}
    assert works(plane.kubeconfig(plugin(stale, good)))
    assert plugin.runs() == 2


def test_a_service_accounts_token_rotates(plane, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    (tmp_path / "ca.crt").write_bytes(plane.ca_file.read_bytes())
    (tmp_path / "token").write_text("expired")
    client = Client(find_target(None, None, service_account=tmp_path), timeout_seconds=10)
    with pytest.raises(Exception, match="did not accept the credentials"):
        client.get("/api/v1/nodes")
    (tmp_path / "token").write_text(plane.tokens["admin"])
    assert b"NodeList" in client.get("/api/v1/nodes")


def test_impersonation(plane, fails):
    fails(plane.kubeconfig({"token": plane.tokens["admin"], "as": "someone-with-no-role"}), 3, "list none of")


def test_headers_for_impersonation_and_none_of_the_token_over_plain_http(plane):
    user = {"token": "secret", "as": "ann", "as-user-extra": {"a.io/team": ["x", "y"]}}
    extra = [("Impersonate-User", "ann"), *(("Impersonate-Extra-a.io%2Fteam", each) for each in "xy")]
    for server, token in (("https://127.0.0.1:1", [("Authorization", "Bearer secret")]), ("http://127.0.0.1:1", [])):
        target = find_target(plane.kubeconfig(user, server=server), None)
        assert authenticate(target).headers == token + extra


def test_a_proxy_that_is_no_url(plane, fails):
    fails(plane.kubeconfig(**{"proxy-url": "http://[::1"}), 2, "not a valid URL")


def test_a_proxy(plane, works, monkeypatch):
    seen = []
    with tunnel(plane, seen) as proxy:
        assert works(plane.kubeconfig(**{"proxy-url": proxy.replace("//", "//user:pass@")}))
        assert set(seen) == {(f"127.0.0.1:{plane.port}", f"Basic {encoded(b'user:pass')}")}
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, proxy)
        # Only the proxy, which goes to loopback whatever it is asked, ever sees this name.
        assert works(plane.kubeconfig(server="https://api.test:6443"))
        assert seen[-1] == ("api.test:6443", None)


def test_tls_options(plane, works, fails):
    assert works(plane.kubeconfig(**{"tls-server-name": "api.test"}))
    assert works(plane.kubeconfig(**{"certificate-authority": None, "insecure-skip-tls-verify": True}))
    fails(plane.kubeconfig(**{"tls-server-name": "other.test"}), 3, "TLS failed")
    fails(plane.kubeconfig(**{"certificate-authority": None}), 3, "TLS failed")


def test_a_server_that_cannot_be_reached(plane, fails):
    fails(plane.kubeconfig(server=f"https://127.0.0.1:{free_port()}"), 3, "Connection refused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        kubeconfig = plane.kubeconfig(server=f"http://127.0.0.1:{silent.getsockname()[1]}")
        fails(kubeconfig, 3, "did not answer in time", "--request-timeout", "100ms")


def test_credentials_that_do_not_work(plane, fails, plugin, save):
    token = plane.tokens["admin"]
    fails(plane.kubeconfig({"token": token + "0"}), 3, "did not accept the credentials")
    fails(plane.kubeconfig({"token": token + "\nx"}), 2, "characters that HTTP cannot carry")
    fails(plane.kubeconfig(plugin({"tokne": token})), 3, "gave no usable credential")
    absent = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./absent", "installHint": "Install\nit."}
    fails(plane.kubeconfig({"exec": absent}), 3, "could not be run: No such file or directory. Install it.")
    fails(plane.kubeconfig({"exec": absent | {"command": "false"}}), 3, "failed: process returned 1")
    fails(plane.kubeconfig({"client-certificate-data": encoded(b"x"), "client-key-data": encoded(b"x")}), 2, "PEM")
    fails(plane.kubeconfig({"auth-provider": {"name": "gcp"}}), 2, "exec plugin instead")
    fails(save(f"users:\n- user: {{token: '{token}\n", "config"), 2, "not valid YAML")
    fails(save([b.node()]), 2, "it is not a kubeconfig")


def test_no_kubeconfig_at_all(run, save):
    assert run("report").exit_code == 3
    result = run("size", save([b.deployment(2, {b.GPU: 1})]), "-o", "json")
    assert json.loads(result.stdout)["workloads"][0]["totalGpus"] == 2
    assert "only FILE is read" in result.stderr


def test_an_empty_token_file_is_named_and_not_taken_for_no_user(plane, run, save):
    result = run("report", "--kubeconfig", plane.kubeconfig({"tokenFile": str(save("\n", "token"))}))
    assert (result.exit_code, result.stderr.endswith("token is empty\n")) == (3, True)
