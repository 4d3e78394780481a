"""Programs that tests need. Where one cannot be had the test is skipped loudly, and in CI it fails."""

import os
import shutil
import subprocess
import tarfile
import warnings

import pytest

from tests.control_plane.install import CACHE, UnavailableError, programs


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(what)
    warnings.warn(f"NOT TESTED: {what}", stacklevel=2)
    pytest.skip(f"NOT TESTED: {what}")


def on_path(*names):
    return next(filter(None, map(shutil.which, names)), None) or lacking(f"there is no {names[0]} on PATH")


def fetched(name="control-plane"):
    try:
        return programs(name)
    except UnavailableError as error:
        return lacking(str(error))


def axe_core(version="4.14.1"):
    """The script of the accessibility checker, from its npm package."""
    if not (package := CACHE / f"axe-core-{version}.tgz").exists():
        CACHE.mkdir(exist_ok=True)
        subprocess.run([on_path("npm"), "pack", "--silent", f"axe-core@{version}"], cwd=CACHE, check=True)
    with tarfile.open(package) as archive:
        return archive.extractfile("package/axe.min.js").read().decode()
