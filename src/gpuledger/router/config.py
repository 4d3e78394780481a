"""Read an EndpointPickerConfig, fill in its defaults, and refuse by name whatever would not work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from gpuledger.cluster.coerce import coerce, explain
from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.connect.yaml_files import documents
from gpuledger.errors import InputError
from gpuledger.router import filters, prompts, scorers
from gpuledger.router.pages import GpuSource, MetricsSource, Source
from gpuledger.router.plugins import (
    GPU_PRODUCER,
    GPU_UTILIZATION,
    LOAD_PRODUCER,
    SERVER_LOAD,
    EndpointAttribute,
    Filter,
    Name,
    Number,
    Picker,
    Plugin,
    Scorer,
)
from gpuledger.router.prefix import PrefixProducer
from gpuledger.router.server_load import CoreExtractor, LoadReader

T = TypeVar("T")
P = TypeVar("P", bound=Plugin)


class _GpuExtractor(Plugin, frozen=True):
    pass


class _InFlightProducer(Plugin, frozen=True):
    pass


TYPES: dict[str, type[Plugin]] = {
    "metrics-data-source": MetricsSource,
    LOAD_PRODUCER: CoreExtractor,
    "dcgm-data-source": GpuSource,
    GPU_PRODUCER: _GpuExtractor,
    "approx-prefix-cache-producer": PrefixProducer,
    "inflight-load-producer": _InFlightProducer,
    "endpoint-attribute-filter": filters.AttributeFilter,
    "label-selector-filter": filters.SelectorFilter,
    "by-label-selector": filters.SelectorFilter,
    "by-label": filters.LabelFilter,
    "decode-filter": filters.DecodeFilter,
    "prefill-filter": filters.PrefillFilter,
    "encode-filter": filters.EncodeFilter,
    "utilization-detector": filters.SaturationDetector,
    "endpoint-attribute-scorer": scorers.AttributeScorer,
    "queue-scorer": scorers.QueueScorer,
    "running-requests-size-scorer": scorers.RunningScorer,
    "kv-cache-utilization-scorer": scorers.KvCacheScorer,
    "prefix-cache-scorer": scorers.PrefixScorer,
    "lora-affinity-scorer": scorers.LoraScorer,
    "active-request-scorer": scorers.ActiveRequestScorer,
    "load-aware-scorer": scorers.LoadAwareScorer,
    "max-score-picker": scorers.MaxScorePicker,
    "random-picker": scorers.RandomPicker,
    "weighted-random-picker": scorers.WeightedRandomPicker,
    "single-profile-handler": Plugin,
    "openai-parser": prompts.OpenAiParser,
    "anthropic-parser": prompts.AnthropicParser,
    "vllmhttp-parser": prompts.BodyParser,
    "sglanghttp-parser": prompts.BodyParser,
    "passthrough-parser": prompts.PassthroughParser,
}
_DEFAULT_WEIGHTS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}


class _Declaration(CheckedPart, frozen=True):
    type: Name
    name: str = ""
    parameters: Mapping[str, Any] = EMPTY


class _Reference(CheckedPart, frozen=True):
    plugin_ref: Name


class _Step(_Reference, frozen=True):
    weight: Number = 1


class _Profile(CheckedPart, frozen=True):
    name: str = ""
    plugins: tuple[_Step, ...] = ()


class _Feed(_Reference, frozen=True):
    extractors: tuple[_Reference, ...] = ()


class _DataLayer(CheckedPart, frozen=True):
    sources: tuple[_Feed, ...] = ()
    inject_defaults: bool = True


class _FlowControl(CheckedPart, frozen=True):
    saturation_detector: _Reference | None = None


class _RequestHandler(CheckedPart, frozen=True):
    parsers: tuple[_Reference, ...] = ()


class _File(CheckedPart, frozen=True):
    api_version: Literal["llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"] = "llm-d.ai/v1alpha1"
    kind: str = ""
    plugins: tuple[_Declaration, ...] = ()
    scheduling_profiles: tuple[_Profile, ...] = ()
    data_layer: _DataLayer = _DataLayer()
    flow_control: _FlowControl = _FlowControl()
    request_handler: _RequestHandler = _RequestHandler()
    feature_gates: tuple[str, ...] = ()
    # Where two of those used to be.
    saturation_detector: _Reference | None = None
    parser: _Reference | None = None


class Config(NamedTuple):
    filters: Sequence[tuple[str, Filter]]
    scorers: Sequence[tuple[str, Scorer, float]]
    picker: Picker
    detector: filters.SaturationDetector
    # Both of these, or neither.
    metrics_source: MetricsSource | None
    load_reader: LoadReader | None
    gpu_sources: Sequence[GpuSource]
    # None where no scorer needs it.
    prefix: PrefixProducer | None
    reads_bodies: bool
    strict_paths: tuple[str, ...]


def default_config() -> Config:
    steps = tuple(_Step(name, weight) for name, weight in _DEFAULT_WEIGHTS.items())
    plugins = tuple(map(_Declaration, _DEFAULT_WEIGHTS))
    return _PluginBuilder(_File(plugins=plugins, scheduling_profiles=(_Profile(plugins=steps),))).config()


def parse_config(data: Any, source: str) -> Config:
    with _about(source):
        if not (isinstance(data, dict) and data.get("kind") == "EndpointPickerConfig" and "apiVersion" in data):
            raise ValueError("it must have an apiVersion and `kind: EndpointPickerConfig`")
        return _PluginBuilder(_converted(data, _File)).config()


def parse_config_text(text: str, source: str) -> Config:
    with _about(source):
        found = [each.data for each in documents(iter([text.encode(errors="replace")])) if each.data is not None]
    return parse_config(found[0] if len(found) == 1 else None, source)


@contextmanager
def _about(place: str) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from error
    except (ValueError, InputError) as error:
        raise InputError(f"{place}: {error}") from error


def _converted(data: Any, wanted: type[T]) -> T:
    unread: list[str] = []
    coerced = coerce(data, wanted, unread)
    if unread:
        raise ValueError(f"the field {unread[0]} is unknown or not supported")
    return msgspec.convert(coerced, wanted, strict=False)


class _PluginBuilder:
    def __init__(self, file: _File) -> None:
        self._file = file
        self._plugins: dict[str, Plugin] = {}
        if lacking := list(dict.fromkeys(each.type for each in file.plugins if each.type not in TYPES)):
            close = get_close_matches(lacking[0], TYPES, n=1, cutoff=0.9)
            hint = f"did you mean {close[0]}?" if close else f"the types are {', '.join(TYPES)}"
            raise ValueError(f"there is no plugin type {', '.join(lacking)}; {hint}")
        for each in file.plugins:
            if (name := each.name or each.type) in self._plugins:
                raise ValueError(f"two plugins are named {name}")
            with _about(f"plugin {name}"):
                self._plugins[name] = _converted(dict(each.parameters), TYPES[each.type])
        for gate in file.feature_gates:
            name, _, value = gate.partition("=")
            if name != "haPopulateNonLeaderDatastore" and (name, value.lower()) != ("flowControl", "false"):
                raise ValueError(f"the feature gate {name} is unknown or not supported")

    def config(self) -> Config:
        file, steps = self._file, self._steps()
        pickers = [plugin for _, plugin, _ in steps if isinstance(plugin, Picker)]
        if len(pickers) > 1:
            raise ValueError("a profile can have only one picker")
        metrics_source, extractor, gpu_sources = self._feeds()
        has_lora = any(isinstance(plugin, scorers.LoraScorer) for _, plugin, _ in steps)
        with _about(f"plugin {LOAD_PRODUCER}"):
            reader = LoadReader(extractor, reads_adapters=has_lora) if extractor else None
        produced = {GPU_UTILIZATION} if gpu_sources else set()
        produced |= (
            {SERVER_LOAD, *(EndpointAttribute(LOAD_PRODUCER, name) for name in reader.attributes)} if reader else set()
        )
        for name, plugin, _ in steps:
            with _about(f"plugin {name}"):
                _check_produced(plugin.needs, produced)
                if isinstance(plugin, scorers.ActiveRequestScorer) and plugin.in_flight_load_producer_name:
                    self._named(plugin.in_flight_load_producer_name, _InFlightProducer, "an inflight-load-producer")
        detector = file.flow_control.saturation_detector or file.saturation_detector
        named_parsers = file.request_handler.parsers or ([file.parser] if file.parser else [])
        parsers = [self._named(each.plugin_ref, prompts.BodyParser, "a parser") for each in named_parsers]
        parsers = parsers or [prompts.OpenAiParser(), prompts.AnthropicParser()]
        return Config(
            filters=[(name, plugin) for name, plugin, _ in steps if isinstance(plugin, Filter)],
            scorers=[(name, plugin, weight) for name, plugin, weight in steps if isinstance(plugin, Scorer)],
            picker=pickers[0] if pickers else self._declared(Picker) or scorers.MaxScorePicker(),
            detector=self._named(detector.plugin_ref, filters.SaturationDetector, "a utilization-detector")
            if detector
            else self._declared(filters.SaturationDetector) or filters.SaturationDetector(),
            metrics_source=metrics_source,
            load_reader=reader,
            gpu_sources=gpu_sources,
            prefix=self._prefix([plugin for _, plugin, _ in steps if isinstance(plugin, scorers.PrefixScorer)]),
            reads_bodies=not all(isinstance(each, prompts.PassthroughParser) for each in parsers),
            strict_paths=tuple(path for each in parsers for path in each.PATHS),
        )

    def _named(self, name: str, kind: type[P], what: str) -> P:
        if (plugin := self._plugins.get(name)) is None:
            raise ValueError(f"no plugin is named {name}")
        if not isinstance(plugin, kind):
            raise ValueError(f"plugin {name} is not {what}")
        return plugin

    def _declared(self, kind: type[P]) -> P | None:
        return next((each for each in self._plugins.values() if isinstance(each, kind)), None)

    def _steps(self) -> list[tuple[str, Plugin, float]]:
        profiles = self._file.scheduling_profiles
        if len(profiles) > 1:
            names = ", ".join(each.name for each in profiles)
            raise ValueError(f"only one scheduling profile is supported, and there are {len(profiles)}: {names}")
        if not profiles:
            return [(name, plugin, 1) for name, plugin in self._plugins.items()]
        return [(s.plugin_ref, self._named(s.plugin_ref, Plugin, ""), s.weight) for s in profiles[0].plugins]

    def _feeds(self) -> tuple[MetricsSource | None, CoreExtractor | None, list[GpuSource]]:
        layer, feeds, gpu_sources = self._file.data_layer, [], []
        for feed in layer.sources:
            name, source = feed.plugin_ref, self._named(feed.plugin_ref, Source, "a data source")
            if len(feed.extractors) != 1:
                raise ValueError(f"the source {name} must have one extractor")
            extractor = feed.extractors[0].plugin_ref
            if isinstance(source, MetricsSource):
                feeds.append((source, self._named(extractor, CoreExtractor, f"a {LOAD_PRODUCER}, which {name} needs")))
            elif isinstance(source, GpuSource):
                self._named(extractor, _GpuExtractor, f"a {GPU_PRODUCER}, which {name} needs")
                gpu_sources.append(source)
        if len(feeds) > 1:
            raise ValueError("only one metrics-data-source is supported")
        if not feeds and layer.inject_defaults:
            feeds = [
                (self._declared(MetricsSource) or MetricsSource(), self._declared(CoreExtractor) or CoreExtractor())
            ]
        return (*feeds[0], gpu_sources) if feeds else (None, None, gpu_sources)

    def _prefix(self, users: Sequence[scorers.PrefixScorer]) -> PrefixProducer | None:
        names = {each.prefix_match_info_producer_name for each in users}
        if len(names) > 1:
            raise ValueError("only one approx-prefix-cache-producer is supported")
        if name := next(iter(names), ""):
            return self._named(name, PrefixProducer, "an approx-prefix-cache-producer")
        return (self._declared(PrefixProducer) or PrefixProducer()) if users else None


def _check_produced(needed: EndpointAttribute | None, produced: set[EndpointAttribute]) -> None:
    if needed is None or needed in produced:
        return
    if needed == SERVER_LOAD:
        raise ValueError("nothing produces the model servers' metrics; list a metrics-data-source in dataLayer.sources")
    if needed == GPU_UTILIZATION:
        hint = f"list a dcgm-data-source with a {GPU_PRODUCER} in dataLayer.sources"
    elif needed.name == GPU_UTILIZATION.name:
        hint = f"write `producer: {GPU_PRODUCER}`"
    else:
        hint = "there are: " + (", ".join(sorted(f"{a.name} of {a.producer}" for a in produced if a.name)) or "none")
    raise ValueError(f"nothing produces the attribute {needed.name} of {needed.producer}; {hint}")
