"""Run the named benchmarks, or all of them. The exit status is 1 if a target is missed."""

import importlib
import sys

BENCHMARKS = (
    "dumps",
    "live",
    "placement",
    "planning",
    "page",
    "events",
    "scheduler",
    "shapes",
    "packing",
    "nodes",
    "replicas",
    "router",
    "training",
)

if __name__ == "__main__":
    results = [importlib.import_module(f"bench.{name}").main() for name in sys.argv[1:] or BENCHMARKS]
    sys.exit(not all(results))
