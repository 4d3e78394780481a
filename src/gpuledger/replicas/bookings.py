"""Room for replicas, handed out one after another beside everything else in the cluster."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuledger.cluster.pods import Pod
from gpuledger.policy.denials import Denial
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.pod_admission import PodAdmission
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.explain import in_short
from gpuledger.simulation.node_supply import NodeSupply
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gangs import NewPod, gangs_of_new


class Booking(NamedTuple):
    # As they are bound.
    pods: list[Pod]
    # The node groups whose new nodes it counts on.
    groups: list[str]


class NoRoom(NamedTuple):
    cause: str
    is_certain: bool


class Bookings:
    """Make it inside a trial of the simulation. `groups` may be counted on to grow, in that order."""

    def __init__(self, simulation: Simulation, groups: Sequence[NodeGroup]) -> None:
        self._simulation = simulation
        self._admission, self._of_pods = Admission(simulation), PodAdmission(simulation.snapshot)
        self._supply = NodeSupply(simulation, groups)
        # Whatever its scheduler thinks, a replica there may get a card that is in use.
        self._avoid = {name for name in simulation.snapshot.nodes if simulation.first_headroom(name).has_two_allocators}
        for group in groups:
            self._supply.add_coming(group)

    def take(self, new: Iterable[NewPod], existing: Sequence[Pod] = ()) -> Booking | NoRoom:
        """Place all of these pods, or say why not."""
        simulation, supply, mark = self._simulation, self._supply, self._simulation.mark()
        if isinstance(created := self._create(new), str):
            return NoRoom(created.removesuffix("."), is_certain=True)
        request = simulation.request_for(gangs_of_new(simulation.snapshot, created))
        if existing:
            request = GangRequest.all_of([GangRequest(existing), request])
        found = simulation.place(request, avoid=self._avoid)
        choices = [[group] for group in supply.groups] + (
            [supply.groups] if len(supply.groups) > 1 < len(request.pods) else []
        )
        is_in_doubt = isinstance(found, CannotTell) and not found.is_too_hard
        for groups in () if is_in_doubt or isinstance(found, Placed) else choices:
            if isinstance(grown := supply.place(request, groups, self._avoid), Placed):
                found = grown
                break
        if isinstance(found, Placed):
            names = {supply.group_of[node].name for node in found.nodes.values() if node in supply.group_of}
            return Booking([simulation.snapshot.pods[ref] for ref in found.nodes], sorted(names))
        refusal = NoRoom(in_short(simulation, found), not is_in_doubt)
        simulation.undo(mark)
        return refusal

    def release(self, booking: Booking) -> None:
        self._admission.delete(booking.pods)

    def _create(self, new: Iterable[NewPod]) -> list[NewPod] | str:
        """With LimitRanges' defaults, and charged to the ResourceQuotas; or why the API server would refuse them."""
        created = []
        for each in new:
            stored = self._of_pods.admit(each.pod)
            if not isinstance(stored, Pod) and stored.code == Denial.LIMIT_RANGE:
                return stored.message
            # A class that the input lacks must not stop a variant. If it is really missing, no replica turns ready.
            created.append(each._replace(pod=stored) if isinstance(stored, Pod) else each)
        denial = self._admission.create([each.pod for each in created])
        return denial.message if denial else created
