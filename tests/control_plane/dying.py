"""`python -m tests.control_plane.dying N COMMAND...` is gpuledger, killed with SIGKILL just before its Nth write."""

import itertools
import os
import signal
import sys
import threading

from gpuledger.cli import main
from gpuledger.runtime.control import Loop

if __name__ == "__main__":
    last, numbers, permit = int(sys.argv.pop(1)), itertools.count(1), Loop.permit

    def permit_or_die(loop):
        """It is asked before every write, to the API server or to a cloud."""
        if threading.current_thread().name != "events" and next(numbers) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return permit(loop)

    Loop.permit = permit_or_die
    main()
