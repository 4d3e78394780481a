"""Words for a gang that was not placed."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from gpuledger.ledger.wording import number
from gpuledger.placement.pod_request import Survey
from gpuledger.placement.reasons import Reason, reason_for, reasons
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.simulation.requests import CannotTell, Refused, Unplaced
from gpuledger.simulation.simulation import Simulation


def reasons_for(simulation: Simulation, unplaced: Unplaced) -> list[Reason]:
    """Why the pod that got stuck has no node, beside those of its gang that were placed before it."""
    finder, pod, refusal = simulation.finder, unplaced.pod, unplaced.refusal
    with _when_stuck(simulation, unplaced):
        request = finder.shape(pod).request(pod)
        if refusal.code == Code.TOPOLOGY_KEY:
            message = f"No node that it could use has the label {refusal.subject}, which it requires."
            return [Reason(refusal.code.value, message, "", [])]
        if refusal.code != Code.SHORTFALL and not (refusal.fatal or request.refusal):
            return [reason_for(request, refusal)]
        return reasons(request, finder.survey(pod, unplaced.area))


def first_reason(simulation: Simulation, unplaced: Unplaced) -> Reason:
    """The one to act on. A cordon is named only where lifting it would help."""
    first = reasons_for(simulation, unplaced)[0]
    if first.code != Code.CORDONED:
        return first
    with simulation.trial():
        for node in [simulation.snapshot.nodes[name] for name in first.nodes]:
            simulation.update_node(replace(node, spec=replace(node.spec, unschedulable=False)))
        lifted = simulation.place(unplaced.request)
        return reasons_for(simulation, lifted)[0] if isinstance(lifted, Refused) else first


def shortfall(unplaced: Unplaced) -> str:
    """A sentence on the gang as a whole, or "" where there is only the pod to speak of."""
    where = f" under one value of {unplaced.required}" if unplaced.required else ""
    if unplaced.is_held_by_queue or unplaced.refusal.code == Code.TOPOLOGY_KEY:
        return ""
    if (wanted := len(unplaced.request.pods)) > 1:
        name = unplaced.request.name or "It"
        return f"{name} needs {wanted} pods together{where}, and there is room for {len(unplaced.placed)}."
    return f"It must be placed{where}." if where else ""


def in_short(simulation: Simulation, unplaced: Unplaced) -> str:
    """A clause, for which no node is looked at that has too few cards."""
    if isinstance(unplaced, CannotTell):
        return f"cannot tell where it fits: {unplaced.cause}"
    finder, pod = simulation.finder, unplaced.pod
    shape, placed, wanted = finder.shape(pod), len(unplaced.placed), len(unplaced.request.pods)
    if unplaced.refusal.code != Code.SHORTFALL or not shape.gpus:
        found = reasons_for(simulation, unplaced)
    else:
        with _when_stuck(simulation, unplaced):
            request, refused = shape.request(pod), {}
            for *_, name in finder.ranking(shape).within(unplaced.area):
                if simulation.versions[name] not in shape.short_of_devices:
                    verdict = finder.closed(shape, name) or finder.verdict(shape, request, name, explains=True)
                    if isinstance(verdict, Refusal) and simulation.versions[name] not in shape.short_of_devices:
                        refused[name] = verdict
            found = reasons(request, Survey({}, refused)) if refused else []
    text = found[0].message.removesuffix(".") if found else ""
    text = text or f"no node has {number(shape.gpus)} suitable GPU{'' if shape.gpus == 1 else 's'} free"
    return text[0].lower() + text[1:] + (f", after {placed} of its {wanted} pods" if placed else "")


@contextmanager
def _when_stuck(simulation: Simulation, unplaced: Unplaced) -> Iterator[None]:
    """Within the block, the pods that were placed before the stuck one are in place again."""
    with simulation.question(), simulation.trial():
        for request, placement in unplaced.placed:
            simulation.bind(request, placement)
        yield
