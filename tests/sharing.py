"""Nodes and pods under each scheme that shares cards out. Amounts are in tenths of a card's memory."""

import json

from tests import builders as b

MIB = 16000
ANNOTATED = "annotations"


class Hami:
    def node(self, cards, name="n1", resource=b.GPU):
        listed = [{"id": f"GPU-{at}", "count": 10, "devmem": MIB, "type": "T4", "health": True} for at in range(cards)]
        return b.node(name, {resource: 10 * cards}, annotations={"hami.io/node-nvidia-register": json.dumps(listed)})

    def asks(self, tenths, cards=1):
        return {b.GPU: cards, "nvidia.com/gpumem": tenths * MIB // 10}, {}

    def record(self, card, tenths):
        return {ANNOTATED: {"hami.io/vgpu-devices-allocated": f"GPU-{card},NVIDIA,{tenths * MIB // 10},0:;"}}

    def placeholders(self, cards, on):
        return []

    def running(self, holders, on="n1"):
        """Pods p0, p1 and so on, for pairs of a card and an amount."""
        pods = []
        for at, (card, tenths) in enumerate(holders):
            (limits, notes), metadata = self.asks(tenths), self.record(card, tenths)
            metadata[ANNOTATED] = metadata.get(ANNOTATED, {}) | notes
            pods.append(b.pod(f"p{at}", on, limits, metadata=metadata))
        return pods + self.placeholders({card for card, _ in holders}, on)

    def deployment(self, replicas, tenths, cards=1):
        limits, notes = self.asks(tenths, cards)
        made = b.deployment(replicas, limits)
        made["spec"]["template"]["metadata"][ANNOTATED] = notes
        return made


class Volcano(Hami):
    def node(self, cards, name="n1"):
        listed = "".join(f"GPU-{at},10,{MIB},NVIDIA-T4,true,hami-core:" for at in range(cards))
        units = {"volcano.sh/vgpu-number": 10 * cards, "volcano.sh/vgpu-memory": MIB * cards}
        return b.node(
            name, units | {"volcano.sh/vgpu-cores": 100 * cards}, annotations={"volcano.sh/node-vgpu-register": listed}
        )

    def asks(self, tenths, cards=1):
        return {"volcano.sh/vgpu-number": cards, "volcano.sh/vgpu-memory": tenths * MIB // 10}, {}

    def record(self, card, tenths):
        return {ANNOTATED: {"volcano.sh/vgpu-ids-new": f"GPU-{card},NVIDIA,{tenths * MIB // 10},0:;"}}


class VolcanoUnlisted(Volcano):
    def node(self, cards, name="n1"):
        made = super().node(cards, name)
        made["metadata"][ANNOTATED] = {}
        return made


class Koordinator(Hami):
    RATIO = "koordinator.sh/gpu-memory-ratio"

    def node(self, cards, name="n1"):
        units = dict.fromkeys((self.RATIO, "koordinator.sh/gpu-core", "koordinator.sh/gpu.shared"), 100 * cards)
        return b.node(name, units | {b.GPU: cards, "koordinator.sh/gpu-memory": f"{16 * cards}Gi"})

    def asks(self, tenths, cards=1):
        return {"koordinator.sh/gpu.shared": cards, self.RATIO: 10 * tenths * cards}, {}

    def record(self, card, tenths):
        given = {"gpu": [{"minor": card, "resources": {self.RATIO: str(10 * tenths)}}]}
        return {ANNOTATED: {"scheduling.koordinator.sh/device-allocated": json.dumps(given)}}


class Gpushare(Hami):
    def node(self, cards, name="n1"):
        return b.node(name, {"aliyun.com/gpu-count": cards, "aliyun.com/gpu-mem": 20 * cards})

    def asks(self, tenths, cards=1):
        return {"aliyun.com/gpu-mem": 2 * tenths}, {}

    def record(self, card, tenths):
        return {ANNOTATED: {"ALIYUN_COM_GPU_MEM_IDX": str(card)}}


class Kai(Hami):
    def node(self, cards, name="n1"):
        return b.node(name, {b.GPU: cards}, b.nvidia_labels(count=cards, memory=MIB + 64))

    def asks(self, tenths, cards=1):
        amount = {"gpu-fraction": str(tenths / 10)} if tenths % 2 else {"gpu-memory": str(tenths * MIB // 10)}
        return {}, amount | {"gpu-fraction-num-devices": str(cards)}

    def record(self, card, tenths):
        return {"labels": {"runai-gpu-group": f"g{card}"}}

    def placeholders(self, cards, on):
        return [
            b.pod(f"r{each}", on, {b.GPU: 1}, namespace="kai", metadata=self.record(each, 0)) for each in sorted(cards)
        ]


SCHEMES = {each.__name__: each() for each in (Hami, Volcano, VolcanoUnlisted, Koordinator, Gpushare, Kai)}
