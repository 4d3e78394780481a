"""NVIDIA's Multi-Instance GPU profiles: what part of a card each is, and how many fit on one."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuledger.cluster.quantity import Exact, ratio

# Device names drop the dots: `gpu-0-mig-3g20gb-9-4`.
_PROFILE = re.compile(r"(?<![0-9a-z])(?:([1-7])c\.?)?([1-7])g\.?([1-9]\d{0,3})gb([.+]me\b)?")
_SLICES = ((re.compile(r"\bA30\b|RTX PRO 6000", re.I), 4), (re.compile(r"RTX PRO (5000|4500)", re.I), 2))
# Profiles that only such cards have, for where nothing gives the model.
_SLICES_OF_PROFILE = {(1, 6): 4, (2, 12): 4, (4, 24): 4, (2, 48): 4, (4, 96): 4, (1, 16): 2, (2, 32): 2}
# In GB, for the seven-slice cards whose name does not give it. Of a card with several sizes, the largest.
_MEMORY = {"H100 NVL": 94, "H800 NVL": 94, "H200": 141, "B200": 180, "GB200": 189, "B300": 269, "GB300": 278}
# Every card's smallest profile, which is an eighth of its memory. Any other `1g` is a quarter.
_EIGHTHS_GB = {5, 10, 11, 12, 18, 23, 34, 35}
_EIGHTHS_OF_SLICES = {2: 2, 3: 4, 4: 4, 7: 8}


class Profile(NamedTuple):
    slices: int
    compute_slices: int
    memory_gb: int
    has_media_engines: bool

    def card_slices(self, model: str) -> int:
        for pattern, slices in _SLICES:
            if pattern.search(model):
                return slices
        return 7 if model else _SLICES_OF_PROFILE.get((self.slices, self.memory_gb), 7)

    def share(self, model: str) -> Exact:
        return min(1, ratio(self.compute_slices, self.card_slices(model)))

    def memory_share(self, model: str) -> Exact:
        """A seven-slice card has eight slices of memory. Compute instances share that of their GPU instance."""
        whole: Exact = ratio(self.slices, self.card_slices(model))
        if self.card_slices(model) == 7:
            size = _memory_gb(model)
            is_eighth = size > 5 * self.memory_gb if size else self.memory_gb in _EIGHTHS_GB
            whole = ratio(_EIGHTHS_OF_SLICES.get(self.slices, 1 if is_eighth else 2), 8)
        return ratio(min(1, whole), self._per_instance)

    def most_per_card(self, model: str) -> int:
        instances = 1 if self.has_media_engines else max(1, self.card_slices(model) // self.slices)
        return instances * self._per_instance

    def is_like(self, other: "Profile") -> bool:
        """DCGM and the DRA driver round an instance's memory differently, and DCGM drops suffixes such as `+me`."""
        sizes = self.memory_gb, other.memory_gb
        return self.slices == other.slices and 4 * max(sizes) <= 5 * min(sizes)

    @property
    def _per_instance(self) -> int:
        return max(1, self.slices // self.compute_slices)


def _memory_gb(model: str) -> int:
    # A GH200's name may give the memory of its CPU.
    if "GH200" not in model and (size := re.search(r"\b(\d+)GB\b", model)):
        return int(size[1])
    return next((size for name, size in _MEMORY.items() if re.search(rf"\b{name}\b", model)), 0)


def find_profile(text: str) -> Profile | None:
    match = _PROFILE.search(text)
    return Profile(int(match[2]), int(match[1] or match[2]), int(match[3]), bool(match[4])) if match else None


def fewest_cards(instances: Mapping[Profile, int], model: str) -> int:
    """No label gives the number of cards behind MIG instances, so this is a lower bound."""
    by_compute = sum(profile.share(model) * count for profile, count in instances.items())
    by_memory = sum(profile.memory_share(model) * count for profile, count in instances.items())
    by_profile = (ratio(count, profile.most_per_card(model)) for profile, count in instances.items())
    return math.ceil(max([by_compute, by_memory, *by_profile]))
