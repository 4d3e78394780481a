"""The Containerfile, built with no container engine and no registry. It takes root, debootstrap and buildah.

Debian with its own Python stands in for the base image.
"""

import json
import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.control_plane.install import CACHE
from tests.needs import on_path

ROOT = Path(__file__).parents[2]
_BASE_PACKAGES = "python3-venv,python-is-python3,ca-certificates"


class Image(NamedTuple):
    root: Path
    user: str
    entrypoint: list[str]
    env: dict[str, str]


def base():
    folder, stamp = CACHE / "image/base", CACHE / "image/installed"
    if not stamp.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [on_path("debootstrap"), "--variant=minbase", f"--include={_BASE_PACKAGES}", "bookworm", folder]
        subprocess.run(command, check=True)
        stamp.touch()
    return folder


def build(folder):
    """Everything is kept in the folder."""

    def buildah(*words):
        command = [on_path("buildah"), f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
        done = subprocess.run([*command, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout.strip()

    buildah("from", "--name=base", "scratch")
    buildah("add", "base", base(), "/")
    # So that pip trusts in the build what it trusts here.
    buildah("add", "base", ssl.get_default_verify_paths().cafile, "/etc/ssl/certs/ca-certificates.crt")
    buildah("commit", "--rm", "--disable-compression", "base", "localhost/base")
    buildah("build", "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base", "--tag=gpuledger", ROOT)
    config = json.loads(buildah("inspect", "--type=image", "localhost/gpuledger"))["OCIv1"]["config"]
    root = Path(buildah("mount", buildah("from", "--pull-never", "localhost/gpuledger")))
    return Image(root, config["User"], config["Entrypoint"], dict(each.split("=", 1) for each in config["Env"]))
