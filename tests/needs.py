"""Programs that tests need. Where one cannot be had the test is skipped loudly, and in CI it fails."""

import os
import shutil
import warnings

import pytest

from tests.control_plane.install import UnavailableError, programs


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
