"""The series of a plan. An HPA acts on those named `wva_`, so only a leader that applies may export them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuledger.ledger.books import Books
from gpuledger.replicas.plan import ReplicaPlan, VariantPlan
from gpuledger.replicas.variants import DESIRED_METRIC, short_model_name

_Value = Callable[[VariantPlan], float | None]
_BY_TYPE, _BY_MODEL = ("accelerator_type",), ("model_name",)
_UPSTREAM: tuple[tuple[str, str, tuple[str, ...], _Value], ...] = (
    (DESIRED_METRIC, "The replicas that a variant should have.", _BY_TYPE, lambda row: row.desired),
    ("wva_current_replicas", "The replicas that it has.", _BY_TYPE, lambda row: row.current),
    ("wva_desired_ratio", "Desired over current.", _BY_TYPE, lambda row: row.desired / (row.current or 1)),
    ("wva_saturation_utilization", "Its load.", (*_BY_MODEL, *_BY_TYPE), lambda row: row.utilization),
    ("wva_required_capacity", "Tokens that its model lacks.", (*_BY_MODEL, "unit"), lambda row: row.required_tokens),
    ("wva_spare_capacity", "Tokens that its model can spare.", (*_BY_MODEL, "unit"), lambda row: row.spare_tokens),
    ("wva_kv_cache_tokens_used", "Tokens in its KV caches.", _BY_MODEL, lambda row: row.kv_tokens_used),
    ("wva_kv_cache_tokens_capacity", "The size of its KV caches.", _BY_MODEL, lambda row: row.kv_tokens),
)
_OWN: tuple[tuple[str, str, _Value], ...] = (
    ("current", "The replicas that a variant has.", lambda row: row.current),
    ("target", "The replicas that its load calls for, before damping.", lambda row: row.target),
    ("limited", "1 while it is refused a replica.", lambda row: row.limited),
    (
        "unmeasured",
        "1 while it has ready replicas and no fresh metrics.",
        lambda r: r.ready > 0 and r.utilization is None,
    ),
)


class Exports:
    """The worker replaces each attribute as a whole, and the listener's thread reads them."""

    def __init__(self, instance: str, is_leading: Callable[[], bool]) -> None:
        self._instance = {"controller_instance": instance} if instance else {}
        self._is_leading = is_leading
        self.planned: ReplicaPlan | None = None
        # The last plan that was applied in this term of the Lease.
        self.published: ReplicaPlan | None = None
        self._scalings: Counter[tuple[str, str, str]] = Counter()
        self._limited: Counter[str] = Counter()
        self._gpus: dict[tuple[str, str], float] = {}

    def publish(self, plan: ReplicaPlan, scalings: Iterable[tuple[str, str, str]], books: Books) -> None:
        """`scalings` are the variant, direction and reason of each new decision."""
        names = {row.name for row in plan.variants}
        self._scalings = Counter({key: n for key, n in (self._scalings + Counter(scalings)).items() if key[0] in names})
        self._limited = Counter({row.name: self._limited[row.name] + row.limited for row in plan.variants})
        gpus: dict[tuple[str, str], float] = {}
        for line in (line for account in books.accounts.values() for line in account.lines):
            key = line.vendor, line.model
            gpus[key] = gpus.get(key, 0) + float(line.counts.allocated + line.counts.free)
        self._gpus, self.published = gpus, plan

    def collect(self) -> Iterator[Metric]:
        planned, published = self.planned, self.published
        for name, text, value in _OWN if planned else ():
            family = GaugeMetricFamily(f"gpuledger_replicas_{name}", text, labels=("variant_namespace", "variant"))
            for row in planned.variants if planned else ():
                family.add_metric(row.name.split("/", 1), float(value(row) or 0))
            yield family
        if published and self._is_leading():
            yield from self._upstream(published)

    def _upstream(self, plan: ReplicaPlan) -> Iterator[Metric]:
        for name, text, extra, value in _UPSTREAM:
            family = GaugeMetricFamily(name, text)
            for row in plan.variants:
                known = {"accelerator_type": row.accelerator, "model_name": row.model, "unit": "continuous"}
                if (figure := value(row)) is not None:
                    family.add_sample(name, self._labels(row.name) | {key: known[key] for key in extra}, figure)
            yield family
        scalings = CounterMetricFamily(name := "wva_replica_scaling_total", "Decisions to scale.")
        for (variant, direction, reason), count in self._scalings.items():
            scalings.add_sample(name, self._labels(variant) | {"direction": direction, "reason": reason}, count)
        limited = CounterMetricFamily(name := "wva_decisions_limited_total", "Passes in which a replica was refused.")
        for variant, count in self._limited.items():
            limited.add_sample(name, self._labels(variant) | {"limiter_name": "gpuledger"}, count)
        gpus = GaugeMetricFamily(name := "wva_available_gpus", "Cards that are held or free.")
        for (vendor, model), cards in self._gpus.items():
            labels = {"vendor": vendor, "model": model, "type": short_model_name(model)}
            gpus.add_sample(name, {f"accelerator_{key}": text for key, text in labels.items()} | self._instance, cards)
        yield from (scalings, limited, gpus)

    def _labels(self, variant: str) -> dict[str, str]:
        namespace, _, name = variant.partition("/")
        return {"variant_name": name, "namespace": namespace} | self._instance
