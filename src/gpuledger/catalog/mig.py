"""NVIDIA's Multi-Instance GPU profiles: what part of a card each is, and how many fit on one."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuledger.cluster.quantity import Exact, ratio

# Device names drop the dots: `gpu-0-mig-3g20gb-9-4`.
_PROFILE = re.compile(r"(?<![0-9a-z])(?:([1-7])c\.?)?([1-7])g\.?([1-9]\d{0,3})gb([.+]me\b)?")
_SLICES = ((re.compile(r"\bA30\b|RTX PRO 6000", re.I), 4), (re.compile(r"RTX PRO (5000|4500)", re.I), 2))
_A30_PROFILES = {(1, 6), (2, 12), (4, 24)}
# The one-slice profiles that take a quarter of the memory on cards whose name does not give its size.
_QUARTER_MEMORY_GB = {20, 35, 45, 46, 47}


class Profile(NamedTuple):
    slices: int
    compute_slices: int
    memory_gb: int
    has_media_engines: bool

    def card_slices(self, model: str) -> int:
        for pattern, slices in _SLICES:
            if pattern.search(model):
                return slices
        return 4 if not model and (self.slices, self.memory_gb) in _A30_PROFILES else 7

    def share(self, model: str) -> Exact:
        return min(1, ratio(self.compute_slices, self.card_slices(model)))

    def most_per_card(self, model: str) -> int:
        if self.has_media_engines:
            return 1
        instances = max(1, self.card_slices(model) // self.slices)
        size = re.search(r"\b(\d+)GB\b", model)
        if instances == 7 and (int(size[1]) < 5 * self.memory_gb if size else self.memory_gb in _QUARTER_MEMORY_GB):
            instances = 4
        return instances * max(1, self.slices // self.compute_slices)


def find_profile(text: str) -> Profile | None:
    match = _PROFILE.search(text)
    return Profile(int(match[2]), int(match[1] or match[2]), int(match[3]), bool(match[4])) if match else None


def fewest_cards(instances: Mapping[Profile, int], model: str) -> int:
    """No label gives the number of cards behind MIG instances, so this is a lower bound."""
    by_compute = sum(profile.share(model) * count for profile, count in instances.items())
    by_profile = (ratio(count, profile.most_per_card(model)) for profile, count in instances.items())
    return math.ceil(max([by_compute, *by_profile]))
