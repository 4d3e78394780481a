"""A stand-in for one node's dcgm-exporter, or for a sidecar."""

from dataclasses import dataclass

from tests.control_plane.stand_in import StandIn, series


@dataclass
class Gpu:
    """`pod` is `namespace/name`, or empty as under DRA. `xid` 79 is a card that has fallen off the bus."""

    uuid: str
    percent: float = 0
    pod: str = ""
    xid: int = 0


class Exporter(StandIn):
    """Change `gpus`, or any of them, at any time."""

    def __init__(self, host="127.0.0.1", port=0, *, gpus=(), node=""):
        super().__init__(host, port)
        self.gpus, self.node = list(gpus), node

    def page(self):
        lines = []
        for name, field in (("DCGM_FI_DEV_GPU_UTIL", "percent"), ("DCGM_FI_DEV_XID_ERRORS", "xid")):
            lines.append(f"# HELP {name} Made up.\n# TYPE {name} gauge\n")
            for index, gpu in enumerate(list(self.gpus)):
                namespace, _, pod = gpu.pod.partition("/")
                labels = {"gpu": index, "UUID": gpu.uuid, "Hostname": self.node}
                labels |= {"namespace": namespace, "pod": pod} if pod else {}
                lines.append(series(name, labels, getattr(gpu, field)))
        return "".join(lines)
