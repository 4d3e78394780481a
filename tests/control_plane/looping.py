"""What the stand-ins for controllers share."""

import threading
from contextlib import suppress

from urllib3.exceptions import HTTPError

from tests.control_plane.admin import ApiError


class Looping:
    """Inside a `with`, a thread calls `sync` again and again."""

    poll_seconds = 0.1

    def __enter__(self):
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def _run(self):
        while not self._stopped.wait(self.poll_seconds):
            # Something has changed meanwhile, or a test has stopped the server.
            with suppress(ApiError, HTTPError):
                self.sync()
