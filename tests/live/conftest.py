import json
import os
import warnings

import pytest

from tests.control_plane.install import UnavailableError, programs
from tests.control_plane.kubelet import Kubelet
from tests.control_plane.processes import ControlPlane


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    try:
        folder = programs()
    except UnavailableError as error:
        if os.environ.get("CI"):
            raise
        warnings.warn(f"NOT TESTED: everything that needs a real control plane. {error}", stacklevel=1)
        pytest.skip("NO CONTROL PLANE FOR THIS PLATFORM")
    with ControlPlane(folder, tmp_path_factory.mktemp("plane")) as running:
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

    def run_live(*words, kubeconfig=None):
        result = run(*words, "--kubeconfig", kubeconfig or plane.admin_kubeconfig, "-o", "json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_live
