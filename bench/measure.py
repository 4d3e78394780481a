"""What the benchmarks share: timing a whole process, and saying whether a target was met."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache" / "bench"
GPULEDGER = str(Path(sys.executable).with_name("gpuledger"))


class Run(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_mib: float
    output: str


def run(command: Sequence[object]) -> Run:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            sys.exit(f"{command[0]} failed")
        output.seek(0)
        peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Run(usage.ru_utime + usage.ru_stime, wall, peak, output.read(2**20).decode(errors="replace"))


def side_by_side(commands: Mapping[str, Sequence[object]], rounds: int) -> dict[str, Run]:
    """The median of each figure. The commands take turns, so that a slow spell of the machine hits them all."""
    runs = [{name: run(command) for name, command in commands.items()} for _ in range(rounds)]
    return {
        name: Run(*(statistics.median(each[name][at] for each in runs) for at in range(3)), runs[0][name].output)
        for name in commands
    }


def target(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"{'met ' if met else 'MISS'}  {what}: {value:.3g} ({bound})", flush=True)
    return met
