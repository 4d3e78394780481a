"""The claim that a scheduler generates for extended resources which DRA serves."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuledger.cluster.pods import Container, Pod


class ExtendedRequest(NamedTuple):
    # As it reads in a message.
    name: str
    resource: str
    devices: int
    # None for what only init containers need.
    container: Container | None


def extended_requests(pod: Pod, resources: Iterable[str]) -> list[ExtendedRequest]:
    """The requests of the claim that stands for these extended resources.

    Containers that run together each get a request. An init container reuses their devices, and asks for the rest.
    """
    spec, totals = pod.spec, pod.spec.effective_requests()
    running = [*(each for each in spec.init_containers if each.restart_policy == "Always"), *spec.containers]
    requests: list[ExtendedRequest] = []
    for resource in resources:
        counts = [(int(each.requests[resource].value), each) for each in running if resource in each.requests]
        for count, container in (*counts, (int(totals[resource]) - sum(count for count, _ in counts), None)):
            name = f"{resource.replace('/', ' ')} #{len(requests) + 1}"
            requests += [ExtendedRequest(name, resource, count, container)] if count else []
    return requests
