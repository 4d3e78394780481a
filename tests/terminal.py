"""Run the installed command on a real terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

BIN = Path(sys.executable).parent


def start_on_terminal(*words, stdin=subprocess.DEVNULL, **env):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"} | env
    process = subprocess.Popen([BIN / "gpuledger", *words], stdin=stdin, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    return process, ours


def read_to_end(process, screen):
    output = b""
    with suppress(OSError):
        while block := os.read(screen, 65536):
            output += block
    os.close(screen)
    process.wait(timeout=30)
    return output.decode().replace("\r\n", "\n")


def on_terminal(*words, **env):
    return read_to_end(*start_on_terminal(*words, **env))
