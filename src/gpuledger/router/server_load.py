"""From a model server's series to its Load."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Load
from gpuledger.router.plugins import Name, Plugin
from gpuledger.telemetry.engines import ENGINES, MODEL_LABEL, TRITON_ENGINES, Engine
from gpuledger.telemetry.scanner import Sample

# The series of one name.
Page: TypeAlias = Callable[[str], Sequence[Sample]]

_ENGINE_LABEL, _OLD_ENGINE_LABEL = "llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"
_TOKENSPEED = Engine(
    "tokenspeed",
    waiting=("tokenspeed:num_requests_waiting",),
    running=("tokenspeed:num_requests_running",),
    kv_usage=("tokenspeed:kv_cache_usage_perc",),
)
_PAIR = r'\s*(\w+)\s*=\s*"?([^",{}]*?)"?\s*'
_SPEC = re.compile(rf"\s*([a-zA-Z_:][\w:]*)\s*(?:\{{((?:{_PAIR}(?:,|(?=\}})))*)\}})?\s*", re.A)


@lru_cache(maxsize=1024)
def _parsed(spec: str) -> tuple[str, dict[str, str]]:
    if len(spec) > 1000 or not (match := _SPEC.fullmatch(spec)):
        raise ValueError(f"{spec!r} is neither `name` nor `name{{label=value}}`")
    return match[1], dict(re.findall(f"{_PAIR}(?:,|$)", match[2] or ""))


class CustomMetric(CheckedPart, frozen=True):
    attribute_key: Name
    metric_spec: Name


class EngineConfig(CheckedPart, frozen=True):
    name: Name
    queued_requests_spec: str = ""
    running_requests_spec: str = ""
    kv_usage_spec: str = ""
    lora_spec: str = ""
    cache_info_spec: str = ""
    cache_block_size_label_name: str = ""
    cache_num_blocks_label_name: str = ""
    cache_block_size_spec: str = ""
    cache_num_blocks_spec: str = ""
    custom_metrics: tuple[CustomMetric, ...] = ()

    @property
    def engine(self) -> Engine:
        def given(spec: str) -> tuple[str, ...]:
            return (spec,) if spec else ()

        return Engine(
            self.name,
            waiting=given(self.queued_requests_spec),
            running=given(self.running_requests_spec),
            kv_usage=given(self.kv_usage_spec),
            cache_info=given(self.cache_info_spec),
            block_size_label=self.cache_block_size_label_name or "block_size",
            block_count_label=self.cache_num_blocks_label_name or "num_gpu_blocks",
            block_size=given(self.cache_block_size_spec),
            block_count=given(self.cache_num_blocks_spec),
            lora=given(self.lora_spec),
        )


class CoreExtractor(Plugin, frozen=True):
    ROLE = "a core-metrics-extractor, which a metrics-data-source needs"

    engine_label_key: str = _ENGINE_LABEL
    default_engine: str = "vllm"
    engine_configs: tuple[EngineConfig, ...] = ()


class LoadReader:
    def __init__(self, settings: CoreExtractor, *, reads_adapters: bool) -> None:
        """Raises ValueError for a bad spec or an unknown engine."""
        self._label = settings.engine_label_key or _ENGINE_LABEL
        self._engines = {each.name: each for each in (*ENGINES.values(), *TRITON_ENGINES, _TOKENSPEED)}
        self._engines |= {each.name: each.engine for each in settings.engine_configs}
        if not reads_adapters:
            # Most servers have no such metric, and finding that out takes a look through the whole page.
            self._engines = {name: each._replace(lora=()) for name, each in self._engines.items()}
        self._custom = {each.name: each.custom_metrics for each in settings.engine_configs}
        if (default := self._engines.get(settings.default_engine)) is None:
            raise ValueError(f"defaultEngine {settings.default_engine} is none of {', '.join(self._engines)}")
        self._unlabelled = list(dict.fromkeys((default, *self._engines.values())))
        self.attributes = {each.attribute_key for metrics in self._custom.values() for each in metrics}
        specs = [each.metric_spec for metrics in self._custom.values() for each in metrics]
        for e in self._engines.values():
            specs += [*e.waiting, *e.running, *e.kv_usage, *e.cache_info, *e.block_size, *e.block_count, *e.lora]
        self.names = frozenset(_parsed(spec)[0] for spec in specs)

    def read(self, page: Page, pod_labels: Mapping[str, str], now: float, lifetime_seconds: float) -> Load:
        """Raises ValueError where the page says nothing. A pod that names no engine is tried as each in turn."""
        named = self._engines.get(pod_labels.get(self._label) or pod_labels.get(_OLD_ENGINE_LABEL, ""))
        for engine in [named] if named else self._unlabelled:
            if load := _Reading(page, now, lifetime_seconds).load(engine, self._custom.get(engine.name, ())):
                return load
        raise ValueError(f"it has no fresh metric of {named.name if named else 'a known model server'}")


class _Reading:
    def __init__(self, page: Page, now: float, lifetime_seconds: float) -> None:
        self._page, self._now, self._lifetime = page, now, lifetime_seconds
        self._oldest = now

    def load(self, engine: Engine, custom_metrics: Sequence[CustomMetric]) -> Load | None:
        queues = self._series(engine.waiting)
        waiting, running = _by_engine(queues), _by_engine(self._series(engine.running))
        used = [min(1, value) for value in _by_engine(self._series(engine.kv_usage))]
        custom = {
            each.attribute_key: max(found, key=lambda sample: sample.at or 0).value
            for each in custom_metrics
            if (found := self._series([each.metric_spec], least=-1e100))
        }
        if not (waiting or running or used or custom):
            return None
        caches = self._series(engine.cache_info)
        size = _number(caches, engine.block_size_label) or max(_by_engine(self._series(engine.block_size)), default=0)
        blocks: float = _number(caches, engine.block_count_label) * len(_by_engine(caches))
        blocks = blocks or sum(_by_engine(self._series(engine.block_count)))
        # The value of this one is the time at which it was true.
        lora = max(self._series(engine.lora), key=lambda sample: sample.value, default=None)
        return Load(
            waiting=sum(waiting) if waiting else None,
            running=sum(running) if running else None,
            kv_usage=sum(used) / len(used) if used else None,
            block_tokens=int(size),
            cache_tokens=int(size * blocks),
            running_adapters=_names(lora.labels.get("running_lora_adapters", "") if lora else ""),
            waiting_adapters=_names(lora.labels.get("waiting_lora_adapters", "") if lora else ""),
            max_adapters=_number([lora], "max_lora") if lora else 0,
            models=frozenset(model for each in queues if (model := each.labels.get(MODEL_LABEL))),
            custom=custom,
            read_at=self._oldest,
            good_until=self._oldest + self._lifetime,
        )

    def _series(self, specs: Sequence[str], least: float = 0) -> list[Sample]:
        """Those of the first spec that has any."""
        for spec in specs:
            name, labels = _parsed(spec)
            found = [
                each
                for each in self._page(name)
                if least <= each.value <= 1e100 and (each.at is None or abs(self._now - each.at) <= self._lifetime)
                if not labels or labels.items() <= each.labels.items()
            ]
            if found:
                self._oldest = min(self._oldest, *(math.inf if each.at is None else each.at for each in found))
                return found
        return []


def _by_engine(samples: Sequence[Sample]) -> list[float]:
    """Data-parallel engines have requests of their own. Other series repeat an engine's figure, or are parts of it."""
    if len(samples) == 1:
        return [samples[0].value]
    values: dict[tuple[str | None, ...], float] = {}
    for each in samples:
        key = tuple(map(each.labels.get, ("engine", "dp_rank", "model")))
        values[key] = max(values.get(key, 0), each.value)
    return list(values.values())


def _number(samples: Sequence[Sample], label: str) -> int:
    text = samples[0].labels.get(label, "") if samples else ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else 0


def _names(text: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, text.split(","))))
