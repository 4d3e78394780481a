"""What the ledger notices while it counts."""

from typing import Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType

Severity: TypeAlias = Literal["error", "warning", "info"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_KINDS: dict[str, tuple[Severity, str]] = {
    "overcommitted": ("error", "Workloads are competing for one card. Find them with `gpuledger who`, and move some."),
    "double-allocated": (
        "error",
        "Delete the pods of all but one claim, and make sure that only one scheduler allocates these devices.",
    ),
    "missing-device": (
        "error",
        "Check the driver's log on that node. If the device is gone, delete the claim's pods so that they are placed "
        "again. If the input has no ResourceSlices, add them.",
    ),
    "dual-allocators": (
        "warning",
        "Neither sees what the other hands out. Drain the node, then run only the plugin or only the DRA driver on it.",
    ),
    "unused-claim": ("warning", "If no pod is about to start with it, delete the claim to free its devices."),
    "missing-claim": (
        "warning",
        "Include ResourceClaims of every namespace in the input. If the claim is really gone, delete the pod.",
    ),
    "incomplete-pool": ("warning", "This passes once the driver has published. If it lasts, restart the driver's pod."),
    "unhealthy-device": ("warning", "Read the node's kernel log and the driver's, then reset or replace the card."),
    "driver-not-ready": (
        "warning",
        "Unless the node has just started, check its device plugin or DRA driver. For DRA, the input needs "
        "ResourceSlices.",
    ),
    "idle-gpu": ("warning", "Ask its owner whether it is still needed, or move it to a share of a card."),
    "unservable-request": ("warning", "`gpuledger why` or `gpuledger fit` gives every reason."),
    "incomplete-input": ("warning", "Cards that could be held by what is missing count as unknown until it is read."),
    "unknown-resource": (
        "warning",
        "If it stands for accelerators, add it to a --catalog file under a vendor; if not, ignore it there.",
    ),
    "unknown-driver": (
        "info",
        "If they are accelerators, add the driver to a --catalog file; if not, ignore it there.",
    ),
}

SEVERITY_OF = {code: severity for code, (severity, _) in _KINDS.items()}


class Finding(Struct, frozen=True, gc=False):
    """Something that is wrong, and what to do about it."""

    code: str
    severity: Severity
    kind: str
    object: str
    message: str
    advice: str
    # Where it applies, if to one node or namespace.
    node: str | None = None
    namespace: str | None = None
    # Present only where several clusters are read.
    cluster: str | UnsetType = UNSET


def finding(code: str, kind: str, name: object, message: str, *, node: str = "", namespace: str = "") -> Finding:
    severity, advice = _KINDS[code]
    return Finding(code, severity, kind, str(name), message, advice, node or None, namespace or None)


def by_urgency(item: Finding) -> tuple[int, str, str, str]:
    return SEVERITIES.index(item.severity), item.code, item.object, item.message
