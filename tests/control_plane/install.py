"""Fetch the control plane's programs from conda-forge into .cache, once."""

import asyncio
from pathlib import Path

PACKAGES = ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16")
PREFIX = Path(__file__).parents[2] / ".cache" / "control-plane"


class UnavailableError(Exception):
    """conda-forge has no build for this platform."""


def programs():
    """The folder that holds them."""
    stamp = PREFIX / "installed"
    if not (stamp.exists() and stamp.read_text() == " ".join(PACKAGES)):
        asyncio.run(_install())
        stamp.write_text(" ".join(PACKAGES))
    return PREFIX / "bin"


async def _install():
    import rattler
    from rattler.exceptions import SolverError

    try:
        records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    except SolverError as error:
        raise UnavailableError(f"{', '.join(PACKAGES)} cannot be had for this platform: {error}") from error
    await rattler.install(records, PREFIX, show_progress=False)
