"""Whether the name of an extended resource that no vendor claims suggests an accelerator."""

import re

_ACCELERATOR = re.compile(
    r"gpu|cuda|accel|ascend|gaudi|neuron|kunlun|^(nvidia|amd)\.com/"
    r"|(?<![a-z])[vsx]?(mig|[intxp]pu|dcu|mlu|gcu)(num|mem|memory|cores?|s)?(?![a-z])"
)
# Network devices, switches, monitoring and licences, and the amounts that Intel's plugin offers beside its cards.
_SOMETHING_ELSE = re.compile(
    r"rdma|roce|sriov|mlnx|hostdev|switch|audio|monitoring|licen[cs]e|(?<![a-z])(nics?|ib|efa|net|sev|imex)(?![a-z])"
    r"|^gpu\.intel\.com/(millicores|memory\.max|tiles)$|^npu\.intel\.com/"
)


def suggests_accelerator(resource: str) -> bool:
    name = resource.lower()
    return "/" in name and bool(_ACCELERATOR.search(name)) and not _SOMETHING_ELSE.search(name)
