"""A kubelet with a stand-in for NVIDIA's device plugin. It names the cards, and keeps a record of who shares them."""

from collections import Counter
from fractions import Fraction

from tests import builders as b
from tests.control_plane.kubelet import Kubelet

RESERVATIONS = "kai-resource-reservation"
CARD = "run.ai/reserve_for_gpu_index"


class PluginKubelet(Kubelet):
    """It does for a reservation pod what `reserve-gpu` would, and starts a sharer only once its variables resolve."""

    def __init__(self, admin):
        super().__init__(admin)
        # By a running pod's UID, its part of each card.
        self.cards = {}
        self.overfilled = []
        self.turned_away = []
        self.rejects = lambda pod: False

    def sync(self):
        uids = {pod["metadata"]["uid"] for pod in self._admin.list("Pod")}
        self.cards = {uid: cards for uid, cards in self.cards.items() if uid in uids}
        super().sync()

    def _has_its_claims(self, pod):
        return super()._has_its_claims(pod) and self.variables(pod) is not None

    def variables(self, pod):
        """Those that come from ConfigMaps. None while one of those is missing."""
        found = {}
        for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
            keys = [
                ref for each in container.get("env", ()) if (ref := each.get("valueFrom", {}).get("configMapKeyRef"))
            ]
            for ref in (*keys, *(each["configMapRef"] for each in container.get("envFrom", ()))):
                stored = self._admin.get(b.resource("v1", "ConfigMap", ref["name"], pod["metadata"]["namespace"]))
                if stored is None:
                    return None
                is_wanted = "key" in ref and (ref["key"] in stored["data"] or not ref.get("optional"))
                found |= {ref["key"]: stored["data"][ref["key"]]} if is_wanted else {}
        return found

    def _start(self, pod):
        metadata, node = pod["metadata"], pod["spec"]["nodeName"]
        # A pod may have gone since the last look.
        uids = {each["metadata"]["uid"] for each in self._admin.list("Pod")} - {metadata["uid"]}
        others = [cards for uid, cards in self.cards.items() if uid in uids]
        if variables := self.variables(pod):
            cards = dict.fromkeys(variables["NVIDIA_VISIBLE_DEVICES"].split(","), Fraction(variables["GPU_PORTION"]))
            self.overfilled += [card for card in cards if not card.startswith(f"GPU-{node}-")]
            self.cards[metadata["uid"]] = {"shared": cards}
        elif wanted := int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(b.GPU, 0)):
            count = int(self._admin.get(b.node(node))["status"]["allocatable"][b.GPU])
            held = {card for each in others for card in each.get("units", ())}
            free = [card for at in range(count) if (card := f"GPU-{node}-{at}") not in held][:wanted]
            if len(free) < wanted or self.rejects(pod):
                self.turned_away.append(metadata["name"])
                return {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
            is_reservation = metadata["namespace"] == RESERVATIONS
            self.cards[metadata["uid"]] = {"units": free, "shared": dict.fromkeys(free, 0 if is_reservation else 1)}
            if is_reservation:
                self._admin.patch(pod, {"metadata": {"annotations": {CARD: free[0]}}})
        used = Counter()
        for each in (*others, self.cards.get(metadata["uid"], {})):
            used.update(each.get("shared", {}))
        self.overfilled += [card for card, part in used.items() if part > 1]
        return {}
