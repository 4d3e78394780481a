"""What is shipped: the public names, the wheel, and the examples in the docs."""

import doctest
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gpuledger
from tests.serving import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNS = [
    pytest.param(command, output, id=command)
    for page in PAGES
    for command, output in re.findall(
        r"^\$ gpuledger (.*(?:--demo|-f examples/|=examples/).*)\n((?:(?!\$ |```).*\n)*)", page.read_text(), re.M
    )
]


def test_the_public_names():
    assert gpuledger.__all__ == [
        *("Check", "ClusterError", "Defrag", "DeviceRow", "Diff", "Finding", "Fit", "GpuledgerError", "HolderRow"),
        *("InputError", "Ledger", "ModelRow", "NodeRow", "Pending", "QueueRow", "Reason", "Report", "Size", "Totals"),
        *("WhatIf", "Who", "Why"),
        *("load", "load_live"),
    ]


@pytest.mark.parametrize("command, output", RUNS)
def test_runs_in_the_docs_print_what_they_show(command, output, run, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run(*shlex.split(command)).stdout.strip() == output.strip()


def test_the_python_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = (ROOT / "docs/python.md").read_text().replace("```", "")
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "python.md", None, 0))
    assert result.attempted and not result.failed


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    script = "import gpuledger.cli as cli; print(cli.__file__); cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "report", "--demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.startswith(str(tmp_path.resolve()))
    assert "TOTAL" in result.stdout
    ours = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in ours if not (tmp_path / path.relative_to(ROOT / "src")).exists()] == []
    assert "kubectl-gpuledger" in next(tmp_path.glob("*.dist-info/entry_points.txt")).read_text()


@pytest.mark.opt_in
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it_into_a_new_environment(source, tmp_path):
    """From git, it is the last commit that is installed."""

    def output_of(*words):
        return subprocess.run(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    output_of(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        output_of("env/bin/pip", "wheel", "--no-deps", ROOT)
    output_of("env/bin/pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert "TOTAL" in output_of("env/bin/kubectl-gpuledger", "report", "--demo")
    with serving("--demo", program=[tmp_path / "env/bin/gpuledger"]) as server, serving("--demo") as own:
        assert b"<script" in server.ask("/").data
        assert server.api("report")["totals"] == own.api("report")["totals"]
    page = output_of("env/bin/gpuledger", "report", "--demo", "-o", "html")
    assert (ROOT / "src/gpuledger/views/web/page.css").read_text().strip() in page
