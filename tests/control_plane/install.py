"""Fetch the control plane's programs, Prometheus, Helm and llama.cpp from conda-forge into .cache, once."""

import asyncio
import fcntl
from contextlib import contextmanager
from pathlib import Path

PACKAGES = {
    "control-plane": ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"),
    "prometheus": ("prometheus=2.34.0",),
    "helm": ("kubernetes-helm=3.19.0",),
    "llama": ("llama.cpp ==9222 cpu*",),
}
CACHE = Path(__file__).parents[2] / ".cache"


class UnavailableError(Exception):
    """conda-forge has no build for this platform."""


@contextmanager
def cache_lock():
    """Tests run in several processes, of which only one may fetch at a time."""
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "fetching.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def programs(name="control-plane"):
    """The folder that holds them."""
    packages, prefix = PACKAGES[name], CACHE / name
    stamp = prefix / "installed"
    with cache_lock():
        if not (stamp.exists() and stamp.read_text() == " ".join(packages)):
            asyncio.run(_install(packages, prefix))
            stamp.write_text(" ".join(packages))
    return prefix / "bin"


async def _install(packages, prefix):
    import rattler
    from rattler.exceptions import SolverError

    try:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    except SolverError as error:
        raise UnavailableError(f"{', '.join(packages)} cannot be had for this platform: {error}") from error
    await rattler.install(records, prefix, show_progress=False)
