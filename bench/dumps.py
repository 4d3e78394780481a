"""`report` on large dumps, beside jq and beside the bare decode."""

import json
import shutil
import sys
from pathlib import Path

from bench.measure import CACHE, GPULEDGER, Run, run, side_by_side, target

ROUNDS = 3


def dump_of(nodes: int) -> tuple[Path, dict[str, int]]:
    """A dump and its totals, which are known by construction."""
    CACHE.mkdir(parents=True, exist_ok=True)
    dump, totals = CACHE / f"{nodes}.json", CACHE / f"{nodes}-totals.json"
    if not totals.exists():
        totals.write_text(run([sys.executable, "-m", "bench.make_cluster", "--nodes", nodes, "--output", dump]).output)
    known = json.loads(totals.read_text())
    return dump, {"gpus": known["gpus"], "allocated": known["allocated_gpus"]}


def compare(nodes: int) -> dict[str, Run]:
    dump, truth = dump_of(nodes)
    commands = {
        "gpuledger": [GPULEDGER, "report", "-o", "json", "-f", dump],
        "jq": ["jq", "-f", "bench/count.jq", dump],
        "bare decode": [sys.executable, "-m", "bench.floor", dump],
    }
    runs = side_by_side(commands, ROUNDS)
    totals = json.loads(runs["gpuledger"].output)["totals"]
    if json.loads(runs["jq"].output) != truth or {name: totals[name] for name in truth} != truth:
        sys.exit(f"wrong totals: wanted {truth}, got {totals} and {runs['jq'].output}")
    print(f"{nodes} nodes, {dump.stat().st_size / 1e6:.0f} MB; gpuledger and jq both give the true {truth}")
    for name, each in runs.items():
        print(
            f"  {name:<12} {each.wall_seconds:6.2f} s {each.cpu_seconds:6.2f} s CPU {each.peak_mib:6.0f} MiB",
            flush=True,
        )
    return runs


def main() -> bool:
    if not shutil.which("jq"):
        sys.exit("this benchmark needs jq on the PATH")
    small, large = compare(500), compare(5000)
    ours = large["gpuledger"]
    demo = side_by_side({"demo": [GPULEDGER, "report", "--demo"]}, 11)["demo"]
    print(f"      our CPU over the bare decode's: {ours.cpu_seconds / large['bare decode'].cpu_seconds:.2f}")
    return all(
        [
            target("jq's wall time over ours", large["jq"].wall_seconds / ours.wall_seconds, at_least=7),
            target("jq's CPU over ours", large["jq"].cpu_seconds / ours.cpu_seconds, at_least=5),
            target("our peak memory over jq's", ours.peak_mib / large["jq"].peak_mib, at_most=0.5),
            target("CPU for 10 times the nodes", ours.cpu_seconds / small["gpuledger"].cpu_seconds, at_most=12),
            target("CPU seconds of report --demo", demo.cpu_seconds, at_most=0.3),
        ]
    )
