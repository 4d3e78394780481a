"""The soak's client. It asks ten times a second, and decides of each failure whether the request was lost."""

import json
import threading
import time
from collections import Counter
from contextlib import suppress

from urllib3.exceptions import HTTPError

from tests.control_plane.admin import ApiError
from tests.control_plane.envoy import Envoy
from tests.control_plane.looping import Looping
from tests.story.site import Site

ANSWERED = "answered"


class Client(Looping):
    def __init__(self, site: Site, envoy: Envoy) -> None:
        self._site, self._envoy = site, envoy
        self.outcomes = Counter[str]()
        self.lost: list[str] = []
        self.is_paused = False
        # The outcome of the first request after a pause.
        self.first_outcome: str | None = None
        # Held while a request is out.
        self._asking = threading.Lock()
        self._router_killed = False

    def pause(self) -> None:
        self.is_paused = True

    def resume(self) -> None:
        with self._asking:
            self.is_paused, self.first_outcome = False, None

    def note_kill(self) -> None:
        """Call it just before and just after a router is killed. The requests that are in that process end with it."""
        self._router_killed = True

    def sync(self) -> None:
        with self._asking:
            if not self.is_paused:
                self.outcomes[outcome := self._ask()] += 1
                self.first_outcome = self.first_outcome or outcome

    def _ask(self) -> str:
        models, server, self._router_killed = self._site.models, "", False
        sent_at, ready = time.time(), models.ready
        try:
            body = json.dumps({"model": "llama", "prompt": f"Question {sent_at}"})
            response = self._envoy.ask("POST", "/v1/completions", body, preload_content=False, timeout=300)
            server, text = response.headers.get("x-served-by", ""), response.read().decode()
            if response.status == 200:
                return ANSWERED
            failure = f"{response.status} {text[:200]}"
        except HTTPError as error:
            failure = repr(error)
        seconds, was_killed = time.time() - sent_at, self._router_killed
        if server and server not in [each.address for each in list(models.servers.values())]:
            return "cut off by the death of the server that was answering"
        if was_killed and not failure.startswith(("429", "503")):
            return "cut off by the kill of the router that held it"
        if not (ready := ready & self._staying()):
            return "failed while no replica was ready"
        stamp = time.strftime("%H:%M:%S", time.gmtime(sent_at))
        self.lost.append(f"a request of {stamp} got {failure} after {seconds:.1f} s, and {min(ready)} was ready")
        return "lost"

    def _staying(self) -> set[str]:
        """The pods that are not being deleted. Here a pod that has been Ready stays so until it is deleted."""
        while True:
            with suppress(ApiError, HTTPError):
                pods = (pod["metadata"] for pod in self._site.admin.list("Pod", "ml"))
                return {each["name"] for each in pods if not each.get("deletionTimestamp")}
            time.sleep(0.2)
