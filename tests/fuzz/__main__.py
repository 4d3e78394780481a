"""Fuzz the parsers with atheris, one after another. The next run goes on from the inputs in .cache/fuzz."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from tests.control_plane.install import CACHE
from tests.fuzz import HARNESSES

MEMORY_LIMIT_MIB = 2048


def fuzz(name, seconds):
    """Never returns: libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["gpuledger", "prometheus_client.parser"]):
        harness = importlib.import_module(f"tests.fuzz.{name}")
    folder = Path(CACHE, "fuzz", name)
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for at, seed in enumerate(harness.SEEDS):
        (corpus / f"seed-{at}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in harness.WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words))
    flags = [f"-max_total_time={seconds}", f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-timeout=120"]
    flags += [f"-rss_limit_mb={MEMORY_LIMIT_MIB}", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], harness.check)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(HARNESSES)}; all by default")
    parser.add_argument("--seconds", type=int, default=600, help="for each")
    options = parser.parse_args()
    if len(options.names) == 1:
        fuzz(options.names[0], options.seconds)
    command = [sys.executable, "-m", "tests.fuzz", f"--seconds={options.seconds}"]
    failed = [name for name in options.names or HARNESSES if subprocess.run([*command, name]).returncode]
    sys.exit(f"Found a fault in: {', '.join(failed)}" if failed else 0)


main()
