"""InferenceModelRewrites: which model serves a request that names another."""

from collections.abc import Iterable, Mapping
from random import Random
from typing import NamedTuple

from gpuledger.cluster.inference import InferenceModelRewrite
from gpuledger.cluster.times import moment_of


class Split(NamedTuple):
    """One rule's targets."""

    # The object that it is from.
    source: str
    models: tuple[str, ...]
    # None for equal shares.
    weights: tuple[int, ...] | None

    def draw(self, chance: Random) -> str:
        return chance.choices(self.models, self.weights)[0]


def splits_of(rewrites: Iterable[InferenceModelRewrite]) -> Mapping[str | None, Split]:
    """By the model that is asked for; under None, the rule for every other. The oldest object's first rule wins."""
    splits: dict[str | None, Split] = {}
    for rewrite in sorted(rewrites, key=lambda each: (moment_of(each.metadata.creation_timestamp) or 0, each.ref)):
        for rule in rewrite.spec.rules:
            targets = [each for each in rule.targets if each.model_rewrite]
            weights = tuple(max(0, each.weight) for each in targets)
            split = Split(rewrite.ref.name, tuple(t.model_rewrite for t in targets), weights if any(weights) else None)
            names = (
                [each.model.value for each in rule.matches if each.model.type == "Exact"] if rule.matches else [None]
            )
            for name in names if targets else ():
                splits.setdefault(name, split)
    return splits
