"""Whether a gang can start, and where. Every command and controller asks here, so no two of them disagree."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from gpuledger.cluster.meta import EMPTY, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import Queue
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.books import Books
from gpuledger.placement.verdicts import Budget, Code, Refusal, cannot_tell
from gpuledger.policy.quota import QueuedGang
from gpuledger.simulation.finder import NodeFinder
from gpuledger.simulation.greedy import GangPlacer, hardest_first
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.requests import Area, CannotTell, GangRequest, Placed, Refused
from gpuledger.simulation.search import MAX_PODS, UNFINISHED, GangSearch, search
from gpuledger.simulation.state import SimulationState, queue_refusal
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.pod_groups import GROUP_KINDS

# So that a backlog of hard gangs cannot stall a pass: after this many searches have run out, the rest get a part each.
_FULL_BUDGETS, _SMALL_PART = 5, 20
_MAX_CHANGES = 100_000
# A pod that outlives its grace period by this much is stuck, and no room is expected from it.
_STUCK_SECONDS = 60


class Simulation(SimulationState):
    """All changes must be made inside a `trial`."""

    def __init__(
        self,
        books: Books,
        profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
        *,
        queues_of: Iterable[str] = (),
        lazy: bool = False,
    ) -> None:
        super().__init__(books, profiles, queues_of=queues_of, lazy=lazy)
        self.finder = NodeFinder(self)
        self._is_asked = False
        self._budgets_spent = 0

    @classmethod
    def for_pods(
        cls, books: Books, profiles: Sequence[SchedulerProfile], pods: Iterable[Pod], *, lazy: bool = True
    ) -> "Simulation":
        """For a question about just these pods. The whole cluster is counted only if they may have queues."""
        has_queues = books.snapshot.table(Queue) or books.snapshot.lacks("Queue")
        return cls(books, profiles, queues_of=(pod.spec.scheduler_name for pod in pods if has_queues), lazy=lazy)

    def prefer(self, order: Mapping[str, int] = EMPTY) -> None:
        """Give the order in which nodes are tried for the pods of other schedulers. Ours has its own."""
        self.finder = NodeFinder(self, order)

    def warm_up(self) -> None:
        """Work out now what would otherwise fall on the first question."""
        self.demand.warm_up()
        for name, node in self.snapshot.nodes.items():
            self.first_headroom(name)
            self.headroom(name)
            self.cluster.devices_at(name)
            self.cluster.free_milli(node, "cpu")

    def forget_pods(self) -> None:
        """For one that lives long, between its questions."""
        self.finder.forget_pods()
        if len(self.changed) > _MAX_CHANGES:
            self.changed, self.opened, self.finder = [], [], NodeFinder(self)
        self._budgets_spent = 0

    @contextmanager
    def question(self) -> Iterator[None]:
        """All searches in the block draw on one budget."""
        if self._is_asked:
            yield
            return
        self._is_asked, self.cluster.budget = True, (budget := Budget())
        if self._budgets_spent >= _FULL_BUDGETS:
            budget.tries //= _SMALL_PART
            budget.steps //= _SMALL_PART
        try:
            yield
        finally:
            self._is_asked = False
            self._budgets_spent += budget.tries <= 0 or budget.steps <= 0

    def heeds(self, gang: Gang) -> bool:
        """Whether its pods' scheduler takes them for a gang. One that they do not name may have any plugins."""
        pod = gang.pods[0]
        is_group = gang.key.kind in GROUP_KINDS and gang.key.kind != "KueueWorkload"
        names_a_group = is_group and (gang.group or pod.names_another_scheduler)
        return bool(self.profile(pod.spec.scheduler_name).has_queues or names_a_group or gang.key.kind == "PodGroup")

    def request_for(self, gangs: Iterable[Gang]) -> GangRequest:
        """Put gangs of pods that do not exist in their queues, and ask for all their pods."""
        requests = []
        for gang in gangs:
            self.submit(gang)
            requests.append(
                GangRequest.of(self.snapshot, gang, gang.pods) if self.heeds(gang) else GangRequest(gang.pods)
            )
        return GangRequest.all_of(requests)

    def place(
        self, request: GangRequest, *, within: Area = None, avoid: Collection[str] = ()
    ) -> Placed | Refused | CannotTell:
        """All of its pods or none: each on its best node if that works, and else in any arrangement that does."""
        finder, pods = self.finder, request.pods
        with self.question():
            placer = GangPlacer(finder, request, avoid)
            if not placer.place(within) and (closest := placer.closest):
                hopeless = self._hopeless(closest)
                found = not hopeless and len(pods) > 1 and search(finder, request, within, avoid)
                if found is not True:
                    doubt = hopeless.refusal if hopeless else self._doubt(pods, within, avoid) or found
                    if doubt and doubt.unsure:
                        return CannotTell(
                            **vars(hopeless or closest), cause=str(doubt.subject), is_too_hard=doubt is UNFINISHED
                        )
                    return hopeless or closest
        return Placed(self.nodes_of(pods))

    def place_at(self, pods: Sequence[Pod], nodes: Mapping[Ref, str]) -> bool:
        """Each on the node that was chosen for it earlier, even if room is being kept there. All of them or none."""
        mark, reserved, self.reserved = self.mark(), self.reserved, {}
        with self.question():
            is_placed = all(
                nodes.get(pod.ref) in self.snapshot.nodes and self.finder.place_on(pod, nodes[pod.ref]) is None
                for pod in hardest_first(self.finder, pods)
            )
        self.reserved = reserved
        if not is_placed:
            self.undo(mark)
        return is_placed

    def hardest_first(self, pods: Sequence[Pod]) -> list[Pod]:
        return hardest_first(self.finder, pods)

    def hold_nominated(self, takes: Callable[[Pod], bool]) -> None:
        """Put pods on the nodes that a scheduler has promised them."""
        by_node = self.snapshot.pods_by_nominated_node
        for pod in sorted((pod for name in by_node for pod in by_node[name] if takes(pod)), key=lambda pod: pod.ref):
            name = pod.status.nominated_node_name
            # One that still waits for its victims to go takes its resources all the same.
            if name in self.snapshot.nodes and not self.place_at([pod], {pod.ref: name}):
                self.put_on(pod, name)

    def evict_terminating(self, now: float) -> None:
        """Take away the pods that are on their way out, unless they are stuck."""
        by_node = self.snapshot.pods_by_node
        for node in [name for name in by_node if name != UNBOUND]:
            for pod in [each for each in by_node[node] if each.metadata.deletion_timestamp]:
                if now < (moment_of(pod.metadata.deletion_timestamp) or now) + _STUCK_SECONDS:
                    self.evict(pod)

    def most_replicas(self, gangs_of: Callable[[int], Iterable[Gang]]) -> tuple[int, bool]:
        """The most that were found to fit at once, and whether it is certain that no more do."""
        with self.question(), self.trial():
            one = self.request_for(gangs_of(1))
            whole = GangSearch(self.finder, one, None, ())
            first, is_free = whole.kinds[0], not (one.has_topology or any(map(self.job_of, one.pods)))
            is_doubtful = bool(self._doubt(one.pods, None, ()))
            if is_free and len(whole.kinds) == 1 and ((most := whole.most_of(first))[1] or is_doubtful):
                return most[0] // len(first.pods), not is_doubtful
            bounds = (whole.bound(k) // len(k.pods) if is_free else k.most_anywhere // len(k.pods) for k in whole.kinds)
            low, high, is_sure = 0, min(MAX_PODS // len(one.pods), *bounds), True
        # A count that fails shows how many had room, and the answer is nearly always that.
        guesses = [high] if is_free else [min(high, 8**power) for power in range(6, 0, -1)]
        with self.question():
            while low < high:
                guesses = [each for each in guesses if low < each <= high]
                middle = guesses.pop() if guesses else (low + high + 1) // 2
                with self.trial():
                    found = self.place(self.request_for(gangs_of(middle)))
                if isinstance(found, Placed):
                    low = middle
                else:
                    high, is_sure, room = middle - 1, isinstance(found, Refused), len(found.placed) // len(one.pods)
                    guesses = [room + 1, room]
        return low, is_sure and not is_doubtful

    def _hopeless(self, closest: Refused) -> Refused | None:
        """What no choice of nodes would change. A queue's part is an estimate, so it is asked only after a failure."""
        finder, request, found = self.finder, closest.request, []
        by_queue: dict[object, tuple[QueuedGang, list[Pod]]] = {}
        # A lone pod that found no room has been asked already.
        unasked = request.pods[::-1] if len(request.pods) > 1 or closest.refusal.code != Code.SHORTFALL else []
        for pod in {(finder.shape(pod), self.job_of(pod)): pod for pod in unasked}.values():
            if refusal := finder.refusal_of(finder.shape(pod), finder.shape(pod).request(pod)):
                found.append(Refused(request, pod, refusal))
        for pod in request.pods:
            if job := self.job_of(pod):
                by_queue.setdefault((job.queue, job.terms.preemptible), (job, []))[1].append(pod)
        self.charge_queues()
        for job, pods in by_queue.values():
            if hold := job.refusal(job.accounts.asked_by(pods)):
                found.append(Refused(request, pods[0], queue_refusal(hold), closest.placed))
        return min(found, key=lambda each: each.refusal.unsure, default=None)

    def _doubt(self, pods: Sequence[Pod], within: Area, avoid: Collection[str]) -> Refusal | None:
        nodes = self.snapshot.nodes if within is None else within
        for shape in dict.fromkeys(map(self.finder.shape, pods)):
            for name, doubt in shape.doubts.items():
                if name in nodes and name not in avoid and not self.finder.closed(shape, name):
                    return doubt
        return cannot_tell("not every Node could be read") if self.snapshot.lacks("Node") else None
