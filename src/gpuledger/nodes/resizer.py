"""Change the size of a group. The record is written first, so whoever leads next knows what may have been sent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from gpuledger.errors import GpuledgerError
from gpuledger.nodes.memory import Failure, Order, Record, Resize, pod_id
from gpuledger.nodes.plan import Purchase, RemovalStep
from gpuledger.nodes.provider import Provider, RefusedError, TryAgainError
from gpuledger.nodes.reporter import ScalingReporter
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.state import SavedState
from gpuledger.policy.node_groups import NodeGroup

# Eleven characters each, in a ConfigMap of 1 MiB.
_MAX_ORDERED_PODS = 50_000


class Resizer:
    def __init__(
        self,
        provider: Provider,
        state: SavedState,
        reporter: ScalingReporter,
        settings: NodeSettings,
        clock: Callable[[], float],
    ) -> None:
        self._provider, self._state, self._reporter = provider, state, reporter
        self._settings, self._clock = settings, clock

    def buy(self, purchases: Sequence[Purchase], record: Record) -> bool:
        """Returns whether all were accepted. It stops at the first that is not, since a gang may need them all."""
        now = self._clock()
        for group, nodes, pods, reason, is_for_gang in purchases:
            before = record.copy()
            room = _MAX_ORDERED_PODS - sum(len(order.pods) for order in record.orders.values())
            new = tuple(map(pod_id, pods[: max(0, room)]))
            record.orders[group.name] = Order(record.orders.get(group.name, Order(())).pods + new)
            record.added_at = record.grown_at[group.name] = now
            record.grown_for_gang_at |= {group.name: now} if is_for_gang else {}
            try:
                with self._recorded(group, nodes, record):
                    self._provider.increase(group, nodes)
            except (TryAgainError, RefusedError) as error:
                record.orders, record.added_at = before.orders, before.added_at
                if isinstance(error, RefusedError):
                    record.fail_purchase(group.name, Failure(str(error), now), self._clock(), self._settings)
                    self._reporter.backs_off(group.name, record)
                else:
                    self._reporter.put_off(group, error)
                return False
            self._reporter.grown(group, nodes, pods, reason)
        return True

    def cancel(self, step: RemovalStep, record: Record) -> None:
        assert step.group is not None
        with self._recorded(step.group, -step.replicas, record):
            self._provider.cancel(step.group, step.replicas)
        self._reporter.cancelled(step)

    def delete(
        self,
        group: NodeGroup,
        steps: Sequence[RemovalStep],
        record: Record,
        may_go: Callable[[RemovalStep], bool],
        call_off: Callable[[RemovalStep, RefusedError], None],
    ) -> None:
        """Cluster API is lowered for all its marked Machines at once, and a cloud is told of one instance at a time.

        One that the cloud refuses is given to `call_off`, and holds up no other.
        """
        if not group.is_cloud:
            if all(map(may_go, steps)):
                self._delete(group, steps, record)
            return
        now, keys = self._clock(), [step.instance.key for step in steps if step.instance]
        unsent = set(keys)
        record.deleted |= dict.fromkeys(keys, now)
        record.resizes[group.name] = Resize(group.size, group.size - len(steps), now)
        try:
            self._state.save_record(record)
            for key, step in zip(keys, steps, strict=True):
                if may_go(step):
                    unsent.remove(key)
                    try:
                        self._delete(group, [step], record)
                    except TryAgainError:
                        unsent.add(key)
                        raise
                    except RefusedError as error:
                        unsent.add(key)
                        call_off(step, error)
        finally:
            self._provider.catch_up()
            record.deleted = {key: at for key, at in record.deleted.items() if key not in unsent}
            del record.resizes[group.name]
            if sent := len(keys) - len(unsent):
                record.resizes[group.name] = Resize(group.size, group.size - sent, self._clock(), was_sent=True)

    def _delete(self, group: NodeGroup, steps: Sequence[RemovalStep], record: Record) -> None:
        nodes = {step.instance.name: step.node for step in steps if step.instance and step.node}
        self._provider.delete(group, [step.instance for step in steps if step.instance], nodes)
        record.deleted_at = self._clock()
        for step in steps:
            self._reporter.removed(step)

    @contextmanager
    def _recorded(self, group: NodeGroup, change: int, record: Record) -> Iterator[None]:
        resize = Resize(group.size, group.size + change, self._clock())
        if group.is_cloud:
            record.resizes[group.name] = resize
        try:
            try:
                self._state.save_record(record)
            except GpuledgerError as error:
                raise TryAgainError(f"the record could not be saved: {error}") from error
            if group.is_cloud:
                record.resizes[group.name] = replace(resize, was_sent=True)
            yield
        except (TryAgainError, RefusedError):
            record.resizes.pop(group.name, None)
            raise
        finally:
            if group.is_cloud:
                self._provider.catch_up()
