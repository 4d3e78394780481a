"""Room that is kept for a gang while other pods end. Nothing is evicted for it."""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.cluster.meta import EMPTY, Metadata, Ref
from gpuledger.cluster.pods import Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.scheduling import POOL_LABEL
from gpuledger.placement.verdicts import Refusal
from gpuledger.policy.queues import CPU, MEMORY, Amounts, HoldCode, cpu_and_memory
from gpuledger.policy.quota import QueuedGang
from gpuledger.simulation.finder import NO_ROOM
from gpuledger.simulation.greedy import GangPlacer
from gpuledger.simulation.requests import Area, GangRequest
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.turns import Turn
from gpuledger.simulation.victims import lasting_refusal

_NEVER_ENDING = frozenset({"Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "LeaderWorkerSet"})


class Reservations:
    """They are lifted by `release`, and must not be undone."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._stand_ins: list[Ref] = []
        self._shares: list[tuple[QueuedGang, Amounts]] = []

    def keep(self, turn: Turn, nodes: Mapping[Ref, str]) -> None:
        """Keep all of each node's devices and the pod's CPU and memory there, and the pods' part of their queue."""
        for pod in turn.pods if nodes else ():
            self.keep_node(pod, nodes[pod.ref], str(turn.job.gang.key))
        turn.job.charge(turn.asked)
        self._shares.append((turn.job, turn.asked))

    def keep_node(self, pod: Pod, node: str, claimant: str) -> None:
        """The same for one pod, without its part of its queue."""
        size = cpu_and_memory(pod)
        requests = {CPU: Quantity(f"{size[CPU]}m"), MEMORY: Quantity.of(size[MEMORY])}
        spec = PodSpec(containers=(Container(resources=Resources(requests=requests)),))
        stand_in = Pod(metadata=Metadata(f"{pod.metadata.name} (to come)", pod.metadata.namespace), spec=spec)
        self._simulation.put_on(stand_in, node)
        self._stand_ins.append(stand_in.ref)
        if pod.may_use_devices():
            self._simulation.reserved[node] = claimant

    def release(self) -> None:
        for ref in self._stand_ins:
            self._simulation.evict(self._simulation.snapshot.pods[ref])
        for job, amounts in self._shares:
            job.charge(amounts, -1)
        self._simulation.reserved, self._stand_ins, self._shares = {}, [], []

    def keep_as_others_end(self, turn: Turn) -> bool:
        """For a large job, whose gaps small ones would take as they open. False where waiting would not help."""
        simulation, finder, job = self._simulation, self._simulation.finder, turn.job
        emptiest = sorted(simulation.snapshot.nodes, key=lambda name: (-simulation.headroom(name).free, name))

        def ending(pods: Iterable[Pod]) -> list[Pod]:
            jobs = ((pod, job.accounts.job_of.get(pod.ref)) for pod in pods)
            return [
                pod
                for pod, its in jobs
                if its and its is not job and _NEVER_ENDING.isdisjoint(owner.kind for owner, _ in its.gang.owners)
            ]

        def place(pod: Pod, area: Area, avoid: Collection[str]) -> Refusal | None:
            if finder.place(pod, area, avoid) is None:
                return None
            for name in emptiest:
                is_open = (area is None or name in area) and not (
                    name in avoid or finder.closed(finder.shape(pod), name)
                )
                if (
                    is_open
                    and (pods := ending(simulation.snapshot.pods_by_node[name]))
                    and not lasting_refusal(finder, pod, name)
                ):
                    mark = simulation.mark()
                    for each in pods:
                        simulation.evict(each)
                    if finder.place_on(pod, name) is None:
                        return None
                    simulation.undo(mark)
            return NO_ROOM

        breach = job.queue.breach(turn.asked, preemptible=job.terms.preemptible)
        if breach and breach.code != HoldCode.OVER_LIMIT:
            return False
        with simulation.question(), simulation.trial():
            for other in (each for each in job.accounts.jobs if breach and breach.queue in each.queue.path):
                for pod in ending(list(simulation.active[other].values())) if job.refusal(turn.asked) else ():
                    simulation.evict(pod)
                simulation.charge_queues()
            if job.refusal(turn.asked) or not GangPlacer(finder, turn.request(simulation), making_room=place).place():
                return False
            nodes = simulation.nodes_of(turn.pods)
        # Where the limit is what it waits for, only its part of that is kept.
        self.keep(turn, {} if breach else nodes)
        return True


def pod_to_come(simulation: Simulation, pod: Pod, selector: Mapping[str, str] = EMPTY) -> Pod:
    """An unbound copy of a pod. It is in no queue, so nothing evicts it."""
    job = simulation.job_of(pod)
    labels = {key: value for key, value in pod.metadata.labels.items() if not key.startswith(kai.GROUP_LABEL)}
    labels |= {POOL_LABEL: job.pool} if job else {}
    metadata = replace(pod.metadata, name=f"{pod.metadata.name} (to come)", labels=labels, deletion_timestamp="")
    spec = replace(pod.spec, node_name="", scheduling_gates=(), node_selector={**pod.spec.node_selector, **selector})
    return Pod(metadata=metadata, spec=spec)


def keep_room_for(simulation: Simulation, pod: Pod, *, selector: Mapping[str, str] = EMPTY) -> None:
    """Place a copy of a pod that is to come, if it fits."""
    simulation.place(GangRequest([pod_to_come(simulation, pod, selector)]))
