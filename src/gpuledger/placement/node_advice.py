"""Words for the refusals that are not about devices."""

from gpuledger.cluster.meta import NEW, Ref
from gpuledger.cluster.selectors import NodeSelector
from gpuledger.cluster.storage import PersistentVolume
from gpuledger.ledger.wording import listing
from gpuledger.placement.group import Explainer, Group, amount, nearest
from gpuledger.placement.holders import Held, cheapest_relief
from gpuledger.placement.verdicts import Code, Refusal

_PLURALS = {"PersistentVolumeClaim": "pvc,pv,storageclasses,csinodes", "PersistentVolume": "pv"}


def _missing(group: Group) -> tuple[str, str]:
    kind, name = group.subject
    known = [str(obj.ref) for obj in group.snapshot.objects() if obj.kind == kind]
    if not known:
        return (
            f"{kind} {name} was not found, nor any other {kind}",
            f"Create it or, if this is a dump, add {_PLURALS.get(kind, kind)} to it",
        )
    return f"{kind} {name} was not found; the nearest is {nearest(str(name), known)}", "Create it, or correct the name"


def _node_selector(group: Group) -> tuple[str, str]:
    key, value = group.subject
    values = group.snapshot.nodes_by_label(key)
    if value in values:
        return f"The pod selects nodes with {key}={value}", "Drop that selector to use these nodes"
    if values:
        return f"No node has {key}={value}; the nearest value is {nearest(value, values)}", "Correct the nodeSelector"
    keys = {key for node in group.snapshot.nodes.values() for key in node.metadata.labels}
    return f"No node has the label {key}; the nearest is {nearest(key, keys)}", "Correct the nodeSelector"


def describe(selector: NodeSelector | None) -> str:
    terms = selector.node_selector_terms if selector else ()
    return " or ".join(",".join(map(str, term.match_expressions + term.match_fields)) or "nothing" for term in terms)


def _not_offered(group: Group) -> tuple[str, str]:
    resource, inventory = group.subject, group.pod_request.cluster.inventory
    vendor = inventory.catalog.vendor_of_resource(resource)
    message = f"The pod asks for {resource}, which these nodes do not offer"
    for node in group.refusals if vendor else ():
        if plugin := inventory.plugin_cards(node).get(vendor) if vendor else None:
            if resource in plugin.shares:
                return f"{message}: on {node} the plugin has none that is healthy", "Check the device plugin there"
            return f"{message}; {node} offers {listing(plugin.shares)}", "Ask for that resource"
        if any(card.vendor is vendor for card in inventory.dra_cards(node)):
            advice = f"Ask through a ResourceClaimTemplate, or give a DeviceClass `extendedResourceName: {resource}`"
            return f"{message}; {node} offers its cards through DRA only", advice
    return message, "Add a node that has it"


def _too_small(group: Group) -> tuple[str, str]:
    name, best = group.subject, group.best
    most = amount(name, best.have)
    return (
        f"The pod asks for {amount(name, best.need)} {name}, and the largest of these nodes has {most}",
        f"Ask for at most {most}",
    )


def _in_use(group: Group) -> tuple[str, str]:
    name, best = group.subject, group.best
    if name == "pods":
        return "These nodes have as many pods as they take", f"Move one pod off {group.node}"

    def held_on(node: str, _: Refusal) -> list[Held]:
        pods = group.snapshot.pods_by_node[node]
        return [([pod], used) for pod in pods if (used := pod.spec.effective_requests().get(name, 0))]

    message, relief = (
        f"The pod asks for {amount(name, best.need)} {name}; {free_words(group, name)}",
        cheapest_relief(group, held_on),
    )
    advice = f"Free {amount(name, relief.short)} on {relief.node}, from {relief.holders}"
    return message, advice + (f", or ask for {amount(name, best.have)}" if best.have else "")


def free_words(group: Group, name: str = "") -> str:
    if not group.total:
        return "none is free"
    verb = "is" if group.total == 1 or (name and "/" not in name) else "are"
    if group.total == group.best.have:
        return f"{amount(name, group.total)} {verb} free"
    return f"{amount(name, group.total)} {verb} free, but at most {amount(name, group.best.have)} on one node"


def _claim(ref: Ref) -> str:
    return f"Volume claim {ref}" if NEW not in ref.name else f"The claim for volume {ref.name.partition(NEW)[2][1:]}"


def _home(volume: PersistentVolume) -> str:
    return describe(volume.spec.node_affinity.required) or "another zone"


def _user(ref: Ref) -> str:
    return "another of the workload's pods" if NEW in ref.name else str(ref)


EXPLAINERS: dict[str, Explainer] = {
    Code.CANNOT_TELL: lambda g: (f"Cannot tell: {g.subject}", ""),
    Code.SCHEDULING_GATE: lambda g: (
        f"The pod has the scheduling gate {listing(g.subject)}",
        "Whatever set the gate has to remove it",
    ),
    **dict.fromkeys((Code.MISSING_CLAIM, Code.MISSING_TEMPLATE, Code.MISSING_CLASS, Code.MISSING_VOLUME), _missing),
    Code.SCHEDULER_NODE_SELECTOR: lambda g: (
        f"The scheduler {g.subject} does not use these nodes",
        "Label them for its --node-selector",
    ),
    Code.NODE_POOL: lambda g: (
        f"These nodes are not in its node pool, {g.subject}" if g.subject else "These nodes are kept for a node pool",
        "Change the label kai.scheduler/node-pool of the workload, or of the nodes",
    ),
    Code.UNFENCED: lambda g: (
        f"No taint fences off {listing(g.refusals)}, so nothing is placed there",
        "Taint them, or pass --allow-shared-nodes",
    ),
    Code.DUAL_ALLOCATORS: lambda g: (
        f"No GPU is given out on {listing(g.refusals)}, where a plugin and DRA both offer the cards",
        "Run only one of the two there",
    ),
    Code.SHARED_BY_SCHEME: lambda g: (
        f"No GPU is given out on {listing(g.refusals)}, where another scheduler shares out the cards",
        "Give the pod to that scheduler",
    ),
    Code.ROOM_RESERVED: lambda g: (f"The room on {listing(g.refusals)} is kept for {g.subject}", ""),
    Code.UNSUPPORTED_FRACTION: lambda g: (
        f"Its request for a part of a GPU cannot be used: {g.subject}",
        "Correct the annotations, and create the pod again",
    ),
    Code.MISSING_QUEUE: lambda g: (g.detail.message.removesuffix("."), "Name another in kai.scheduler/queue"),
    **dict.fromkeys(
        (Code.QUEUE_LIMIT, Code.QUEUE_QUOTA),
        lambda g: (g.detail.message.removesuffix("."), "Wait for the queue's other work to end, or raise that figure"),
    ),
    Code.NODE_NAME: lambda g: (f"The pod names node {g.subject}", "Drop spec.nodeName"),
    Code.NODE_SELECTOR: _node_selector,
    Code.NODE_AFFINITY: lambda g: (
        f"The pod's node affinity wants {describe(g.subject)}",
        "Loosen it to use these nodes",
    ),
    Code.NODE_FEATURE: lambda g: (
        f"The pod needs the feature {g.subject}, which these nodes do not declare",
        "Upgrade their kubelets, or turn that feature gate on",
    ),
    Code.CORDONED: lambda g: ("These nodes are cordoned", f"Run `kubectl uncordon {g.node}`"),
    Code.NODE_TAINT: lambda g: (f"The pod does not tolerate the taint {g.subject}", "Add a toleration for it"),
    Code.RESOURCE_NOT_OFFERED: _not_offered,
    Code.RESOURCE_TOO_SMALL: _too_small,
    Code.RESOURCE_IN_USE: _in_use,
    Code.HOST_PORT: lambda g: (f"Host port {g.subject} is taken, on {g.node} by {_user(g.detail)}", "Use another port"),
    Code.VOLUME_UNUSABLE: lambda g: (g.subject, "Mend or replace the claim"),
    Code.VOLUME_NODE_AFFINITY: lambda g: (
        f"{_claim(g.subject)} is bound to a volume for {_home(g.detail)}",
        "Use a volume that these nodes reach",
    ),
    Code.VOLUME_BINDING: lambda g: (
        f"{_claim(g.subject)} can be neither bound nor provisioned on these nodes",
        "Add a volume there, or widen the storage class's allowedTopologies",
    ),
    Code.VOLUME_LIMIT: lambda g: (
        f"The pod attaches {g.best.need} volumes of {g.subject}, and there is room for {g.best.have}",
        f"Move a pod that has such volumes off {g.node}",
    ),
    Code.DISK_IN_USE: lambda g: (
        f"The disk of volume {g.subject} is in use, on {g.node} by {_user(g.detail)}",
        "Stop that pod",
    ),
    Code.TOPOLOGY_KEY: lambda g: (f"The pod spreads over {g.subject}, a label that these nodes lack", "Label them"),
    Code.TOPOLOGY_SPREAD: lambda g: (
        f"Pods with {g.subject[0]} would be spread over {g.subject[1]} with a skew of {g.best.need}",
        f"Raise maxSkew from {g.best.have} to {g.best.need}",
    ),
    Code.POD_AFFINITY: lambda g: (
        f"The pod wants one with {g.subject[0]} in the same {g.subject[1]}, and there is none",
        "Start such a pod there, or make the affinity a preference",
    ),
    Code.POD_ANTI_AFFINITY: lambda g: (
        f"The pod avoids those with {g.subject[0]} in the same {g.subject[1]}, and there is one",
        "Make the anti-affinity a preference",
    ),
    Code.REPELLED: lambda g: (
        f"A pod in the same {g.subject[1]} has an anti-affinity to those with {g.subject[0]}",
        "Move that pod, or change this one's labels",
    ),
}
