"""Keep a request within one revision of a DisaggregatedSet, since two revisions may not share a KV format."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from gpuledger.cluster.meta import CheckedPart
from gpuledger.cluster.selectors import parse_selector
from gpuledger.router.plugins import EndpointState, HeaderName, Name, PickObserver, RoutingCycle

_selector = lru_cache(maxsize=16)(parse_selector)


class RolloutScope(CheckedPart, frozen=True):
    label_selector: Name


class HeaderSelector(CheckedPart, frozen=True):
    header_name: HeaderName
    label_key: Name
    mode: Literal["strict", "prefer"]
    name: str = ""


class RoleList(CheckedPart, frozen=True):
    values: tuple[Name, ...] = ()


class RevisionGating(CheckedPart, frozen=True):
    mode: Literal["sum", "max-role", "disabled"]
    required_roles: tuple[Name, ...] = ()
    # The same, as llm-d 0.10 spells it.
    require_roles: RoleList = RoleList()
    revision_label_key: Name = "disaggregatedset.x-k8s.io/revision"
    role_label_key: Name = "disaggregatedset.x-k8s.io/role"

    def __post_init__(self) -> None:
        if self.mode != "disabled" and not self.roles:
            raise ValueError(f"the mode {self.mode} needs requiredRoles")

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required_roles or self.require_roles.values


class RolloutScreener(PickObserver, frozen=True):
    """Narrows the candidates once, before any profile runs."""

    scope: RolloutScope
    revision_gating: RevisionGating
    header_selectors: tuple[HeaderSelector, ...] = ()

    def __post_init__(self) -> None:
        _selector(self.scope.label_selector)

    @property
    def headers(self) -> Sequence[str]:
        return [each.header_name for each in self.header_selectors]

    def covered(self, candidates: list[EndpointState]) -> list[EndpointState]:
        """Those whose revision has a ready pod in every role."""
        if self.revision_gating.mode == "disabled":
            return candidates
        weights = self._weights(candidates)
        return [each for each in candidates if self._revision(each) in weights]

    def screen(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        weights = self._weights(candidates)
        for selector in self.header_selectors:
            if selector.mode == "strict" and (wanted := cycle.request.headers.get(selector.header_name.lower())):
                candidates = [each for each in candidates if each.labels.get(selector.label_key) == wanted]
        if self.revision_gating.mode == "disabled":
            return candidates
        if not (revisions := sorted(weights.keys() & set(map(self._revision, candidates)))):
            return []
        (chosen,) = cycle.context.chance.choices(revisions, [weights[each] for each in revisions])
        return [each for each in candidates if self._revision(each) == chosen]

    def after_pick(self, cycle: RoutingCycle) -> None:
        for selector in self.header_selectors:
            if value := cycle.destinations[0].member.labels.get(selector.label_key):
                cycle.response_headers[selector.header_name.lower()] = value

    def _revision(self, candidate: EndpointState) -> str:
        return candidate.labels.get(self.revision_gating.revision_label_key, "")

    def _weights(self, candidates: Sequence[EndpointState]) -> dict[str, int]:
        """By revision, for those that have every role."""
        gating, selector = self.revision_gating, _selector(self.scope.label_selector)
        pods: dict[str, Counter[str | None]] = defaultdict(Counter)
        for each in {each.endpoint.member.pod: each for each in candidates}.values():
            if (revision := self._revision(each)) and selector.matches(each.labels):
                pods[revision][each.labels.get(gating.role_label_key)] += 1
        whole = {revision: counts for revision, counts in pods.items() if all(counts[role] for role in gating.roles)}
        roles = gating.roles
        if gating.mode == "max-role":
            roles = (max(roles, key=lambda role: sum(counts[role] for counts in whole.values())),)
        return {revision: sum(counts[role] for role in roles) for revision, counts in whole.items()}
