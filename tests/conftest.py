import json
import os
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from gpuledger.cli import gpuledger
from tests.builders import as_list

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
# For `pytest --hypothesis-profile thorough`.
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=2000)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch):
    """Above all, no test may find a cluster that it did not start."""
    for name in ("GPULEDGER_CATALOG", "NO_COLOR", "COLUMNS", "KUBERNETES_SERVICE_HOST", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KUBECONFIG", os.devnull)


@pytest.fixture(scope="session")
def upstream():
    """For tests marked `shared`: the documents of a file under upstream/, such as `crds/NAME.yaml`."""
    folder = Path(os.environ.get("SHARED", Path(__file__).parents[2] / "shared"), "upstream")
    return lambda name: [each for each in yaml.load_all((folder / name).read_text(), yaml.CSafeLoader) if each]


@pytest.fixture
def run():
    """Run the command in this process."""
    return lambda *words, **options: CliRunner().invoke(
        gpuledger, [str(word) for word in words], catch_exceptions=False, **options
    )


@pytest.fixture
def save(tmp_path):
    """Write text, bytes, or a List of objects to a file."""

    def write(content, name="cluster.json"):
        if isinstance(content, list | tuple):
            content = json.dumps(as_list(*content), indent=4)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
