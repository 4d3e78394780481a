"""The ConfigMap in which the history of the queues' usage outlasts a restart."""

from gpuledger.cluster.meta import Ref
from gpuledger.connect.api_objects import Writer
from gpuledger.errors import GpuledgerError
from gpuledger.policy.past_usage import HISTORY_KEY, encode_history, history_in
from gpuledger.runtime.logs import log
from gpuledger.runtime.store import ConfigMapStore
from gpuledger.scheduler.plan import SchedulerMemory

_SAVE_SECONDS = 60


class UsageStore:
    """What could not be read is never written over. A failure is logged, and scheduling goes on."""

    def __init__(self, writer: Writer, ref: Ref) -> None:
        self._store = ConfigMapStore(writer, ref)
        self._is_loaded = False
        self._due_at = 0.0

    def forget(self) -> None:
        """For a new leader, since another may have written meanwhile."""
        self._is_loaded, self._due_at = False, 0.0

    def load(self, memory: SchedulerMemory, now: float) -> None:
        if self._is_loaded or now < self._due_at:
            return
        self._due_at = now + _SAVE_SECONDS
        try:
            memory.usage = memory.usage | history_in(self._store.load())
            self._is_loaded = True
        except GpuledgerError as error:
            log.warning(f"past usage is counted only from now on, and is not saved: {error}")

    def save(self, memory: SchedulerMemory, now: float, *, at_once: bool = False) -> None:
        if self._is_loaded and memory.usage and (at_once or now >= self._due_at):
            self._due_at = now + _SAVE_SECONDS
            try:
                self._store.save({HISTORY_KEY: encode_history(memory.usage)})
            except GpuledgerError as error:
                log.warning(f"past usage was not saved: {error}")
