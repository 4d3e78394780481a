import json

import pytest

from tests.control_plane.kubelet import Kubelet
from tests.control_plane.processes import ControlPlane
from tests.needs import fetched


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(fetched(), tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture
def admin(plane):
    """An empty cluster with a kubelet."""
    plane.admin.wipe()
    with Kubelet(plane.admin):
        yield plane.admin


@pytest.fixture
def live(run, plane):
    """Run a command that must succeed, and return its JSON."""

    def run_live(*words, kubeconfig=None, status=(0,)):
        result = run(*words, "--kubeconfig", kubeconfig or plane.admin_kubeconfig, "-o", "json")
        assert result.exit_code in status, result.stderr
        return json.loads(result.stdout)

    return run_live
