"""Thresholds, priorities and quotas, from the ConfigMaps of llm-d's autoscaler; and the options of the process."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from gpuledger.cluster.coerce import coerce, explain
from gpuledger.cluster.meta import EMPTY, Part, Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import parse_duration
from gpuledger.cluster.variants import SATURATION_CONFIG, ZERO_CONFIG
from gpuledger.connect.yaml_files import documents
from gpuledger.errors import InputError
from gpuledger.replicas.variants import Scope
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile

DEFAULT = "default"


class Tuning(NamedTuple):
    """Times are in seconds."""

    analyzer: str = "tokens"
    scope: Scope = Scope()
    config_namespace: str = "workload-variant-autoscaler-system"
    count_on_node_groups: bool = False
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES
    scale_to_zero: bool = False
    quiet_period: float = 600
    up_delay: float = 0
    down_delay: float = 300
    startup_timeout: float = 900
    burst_memory: float = 3600
    peak_window: float = 60
    # Older readings are no readings, and a longer pause between two passes starts every wait again.
    max_metric_age: float = 300


class ModelSettings(NamedTuple):
    """For one model."""

    kv_cache_threshold: float = 0.8
    queue_length_threshold: float = 5
    kv_spare_trigger: float = 0.1
    queue_spare_trigger: float = 3
    scale_up_threshold: float = 0.85
    scale_down_boundary: float = 0.7
    priority: float = 1
    # For how long it must be quiet before it goes to zero. None if it may not.
    quiet_period: float | None = None


class Limiter(Part, frozen=True):
    type: Literal["quota", "gpu-inventory", "inventory"]
    name: str = ""
    scope: Literal["cluster", "namespace"] = "cluster"
    quotas: Mapping[str, int] = EMPTY
    namespace_quotas: Mapping[str, Mapping[str, int]] = EMPTY
    exclude: tuple[str, ...] = ()


class _Switch(Part, frozen=True):
    enabled: bool | None = None


class _ConfigEntry(msgspec.Struct, frozen=True):
    model_id: str = ""
    namespace: str = ""


class _Saturation(_ConfigEntry, frozen=True, rename="camel"):
    """A 0 is a field that is not set."""

    kv_cache_threshold: float = 0
    queue_length_threshold: float = 0
    kv_spare_trigger: float = 0
    queue_spare_trigger: float = 0
    scale_up_threshold: float = 0
    scale_down_boundary: float = 0
    priority: float = 0
    scale_to_zero: _Switch = _Switch()
    enable_limiter: bool = False
    enable_rescale: bool = False
    limiters: tuple[Limiter, ...] = ()


class _Zero(_ConfigEntry, frozen=True):
    enable_scale_to_zero: bool | None = None
    retention_period: str = ""


E = TypeVar("E", bound=_ConfigEntry)


class Configuration:
    """A ConfigMap in a model's own namespace takes the place of the cluster's. A bad entry is skipped."""

    def __init__(self, config_maps: Mapping[Ref, ConfigMap], tuning: Tuning, warnings: list[str]) -> None:
        self._config_maps, self._tuning, self._warnings = config_maps, tuning, warnings
        self._read: dict[Ref, dict[str, Any]] = {}

    def for_model(self, model: Ref) -> ModelSettings:
        settings, to_zero, period = ModelSettings(), self._tuning.scale_to_zero, self._tuning.quiet_period
        for place, zero in self._entries_for(model, ZERO_CONFIG, _Zero):
            try:
                period = parse_duration(zero.retention_period) if zero.retention_period else period
                to_zero = to_zero if zero.enable_scale_to_zero is None else zero.enable_scale_to_zero
            except ValueError as error:
                self._warnings.append(f"{place} is skipped: retention_period: {error}")
        for place, entry in self._entries_for(model, SATURATION_CONFIG, _Saturation):
            given: dict[str, Any] = {
                name: value for name in ModelSettings._fields if (value := getattr(entry, name, 0))
            }
            if fault := _fault(merged := settings._replace(**given)):
                self._warnings.append(f"{place} is skipped: {fault}")
            else:
                settings = merged
                to_zero = to_zero if entry.scale_to_zero.enabled is None else entry.scale_to_zero.enabled
        return settings._replace(quiet_period=period if to_zero else None)

    def quotas(self) -> list[Limiter]:
        """Only the cluster's ConfigMap can set them."""
        ref = Ref(self._tuning.config_namespace, SATURATION_CONFIG)
        entry = self._entries(ref, _Saturation).get(DEFAULT, _Saturation())
        quotas = [each for each in entry.limiters if each.type == "quota"]
        if entry.enable_rescale:
            self._warnings.append(
                f"ConfigMap {ref}: enableRescale is ignored; no model's replicas are taken for another"
            )
        if quotas and not entry.enable_limiter:
            self._warnings.append(f"ConfigMap {ref}: its quotas do not hold without enableLimiter")
        return quotas if entry.enable_limiter else []

    def _entries_for(self, model: Ref, name: str, kind: type[E]) -> list[tuple[str, E]]:
        """From the least to the most particular."""
        ref = Ref(model.namespace, name)
        ref = ref if ref in self._config_maps else Ref(self._tuning.config_namespace, name)
        found = [
            ((key != DEFAULT, entry.model_id != model.name or bool(entry.namespace)), key, entry)
            for key, entry in self._entries(ref, kind).items()
            if key in (DEFAULT, f"{model.name}#{model.namespace}")
            or (entry.model_id == model.name and entry.namespace in ("", model.namespace))
        ]
        return [(_place(ref, key), entry) for _, key, entry in sorted(found, key=lambda each: each[:2])]

    def _entries(self, ref: Ref, kind: type[E]) -> dict[str, E]:
        if ref not in self._read:
            self._read[ref] = {}
            for key, text in self._config_maps[ref].data.items() if ref in self._config_maps else ():
                entry = _parsed(text, kind)
                if not isinstance(entry, str) and not (entry.model_id or key == DEFAULT or "#" in key):
                    entry = "it has no model_id"
                if isinstance(entry, str):
                    self._warnings.append(f"{_place(ref, key)} is skipped: {entry}")
                else:
                    self._read[ref][key] = entry
        return self._read[ref]


def _place(ref: Ref, key: str) -> str:
    return f"the entry {key} of ConfigMap {ref}"


@lru_cache(maxsize=4096)
def _parsed(text: str, kind: type[_ConfigEntry]) -> _ConfigEntry | str:
    try:
        found = [each.data for each in documents(iter([text.encode(errors="replace")])) if each.data is not None]
        if len(found) > 1:
            return "it has more than one document"
        return msgspec.convert(coerce(found[0] if found else {}, kind, []), kind, strict=False)
    except (InputError, msgspec.ValidationError) as error:
        return explain(error)


def _fault(settings: ModelSettings) -> str:
    if not all(0 <= value < math.inf for value in settings[:-1]):
        return "a figure is negative or is no number"
    if not settings.kv_spare_trigger <= settings.kv_cache_threshold <= 1:
        return "kvCacheThreshold must be from kvSpareTrigger to 1"
    if not settings.scale_down_boundary < settings.scale_up_threshold <= 1:
        return "scaleUpThreshold must be above scaleDownBoundary, and at most 1"
    return ""
