"""Read an EndpointPickerConfig, fill in its defaults, and refuse by name whatever would not work."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from gpuledger.connect.yaml_files import documents
from gpuledger.router import media, prompts, scorers
from gpuledger.router.affinity import PeerSourceProducer
from gpuledger.router.config_file import (
    ConfigFile,
    PluginDeclaration,
    ProfileSection,
    ProfileStep,
    converted,
    errors_about,
)
from gpuledger.router.detectors import ProbabilisticAdmitter, SaturationDetector, UtilizationDetector
from gpuledger.router.flow_settings import FlowSection, FlowSettings, flow_settings
from gpuledger.router.kv_index import PreciseProducer
from gpuledger.router.older_forms import restated
from gpuledger.router.pages import EndpointChanges, GpuExtractor, GpuSource, MetricsSource, Source
from gpuledger.router.plugin_types import DEFAULT_TYPES, IMPLIED_TYPES, TYPES
from gpuledger.router.plugins import (
    GPU_PRODUCER,
    GPU_UTILIZATION,
    LOAD_PRODUCER,
    SERVER_LOAD,
    EndpointAttribute,
    Filter,
    InFlightProducer,
    Picker,
    PickObserver,
    Plugin,
    PrefixSource,
    Scorer,
)
from gpuledger.router.profiles import DisaggregationHandler, PrefixDecider, ProfileHandler, StageHeadersHandler
from gpuledger.router.rollouts import RolloutScreener
from gpuledger.router.server_load import CoreExtractor, LoadReader
from gpuledger.router.sessions import AgentIdentity
from gpuledger.router.topology import TopologyExtractor

P = TypeVar("P", bound=Plugin)

_DEFAULT_WEIGHTS = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}
# These act by being declared. Any other must be named by a profile, a section or a plugin.
_SELF_STARTING = (RolloutScreener, ProbabilisticAdmitter, PeerSourceProducer, AgentIdentity, PrefixDecider)
# These may be listed as extractors of a source of changes. They follow the pool whether or not they are.
_FOLLOWERS = (PrefixSource, InFlightProducer, media.MediaCacheProducer, TopologyExtractor, RolloutScreener)
_SUCCESSORS = {
    "tokenizer": "a token-producer with `vllm.url`",
    "precise-prefix-cache-scorer": "a precise-prefix-cache-producer with a prefix-cache-scorer",
}


class RoutingProfile(NamedTuple):
    filters: Sequence[tuple[str, Filter]]
    scorers: Sequence[tuple[str, Scorer, float]]
    picker: Picker


class Config(NamedTuple):
    # Those that can run.
    profiles: Mapping[str, RoutingProfile]
    handler: ProfileHandler
    detector: SaturationDetector
    screeners: Sequence[RolloutScreener]
    admitters: Sequence[ProbabilisticAdmitter]
    observers: Sequence[PickObserver]
    # They judge a request that comes with `Prefer: if-available`.
    prefix_deciders: Sequence[PrefixDecider]
    # All that are in use, by name; and the default of each kind, by that kind.
    plugins: Mapping[str | type[Plugin], Plugin]
    # None where requests never wait.
    flow_control: FlowSettings | None
    # Both of these, or neither.
    metrics_source: MetricsSource | None
    load_reader: LoadReader | None
    gpu_sources: Sequence[GpuSource]
    # None where no plugin needs a request's tokens.
    tokens: prompts.TokenProducer | None
    identity: AgentIdentity | None
    reads_bodies: bool
    strict_paths: tuple[str, ...]
    # In lower case, those that plugins read.
    headers: frozenset[str]
    # What is written and has no effect.
    warnings: Sequence[str]


def default_config() -> Config:
    steps = tuple(ProfileStep(name, weight) for name, weight in _DEFAULT_WEIGHTS.items())
    plugins = tuple(map(PluginDeclaration, _DEFAULT_WEIGHTS))
    return _PluginBuilder(ConfigFile(plugins=plugins, scheduling_profiles=(ProfileSection("default", steps),))).config()


def parse_config(data: Any, source: str) -> Config:
    with errors_about(source):
        if not (isinstance(data, dict) and data.get("kind") == "EndpointPickerConfig" and "apiVersion" in data):
            raise ValueError("it must have an apiVersion and `kind: EndpointPickerConfig`")
        # First, since a plugin that we lack may bring a section that we do not know.
        _check_types(plugins := restated(converted({"plugins": data.get("plugins")}, ConfigFile).plugins))
        return _PluginBuilder(replace(converted(data, ConfigFile), plugins=plugins)).config()


def parse_config_text(text: str, source: str) -> Config:
    with errors_about(source):
        found = [each.data for each in documents(iter([text.encode(errors="replace")])) if each.data is not None]
    return parse_config(found[0] if len(found) == 1 else None, source)


def _check_types(declarations: Sequence[PluginDeclaration]) -> None:
    if lacking := list(dict.fromkeys(each.type for each in declarations if each.type not in TYPES)):
        close = get_close_matches(lacking[0], TYPES, n=1, cutoff=0.9)
        hint = f"did you mean {close[0]}?" if close else f"the types are {', '.join(TYPES)}"
        successors = " and ".join(_SUCCESSORS[each] for each in lacking if each in _SUCCESSORS)
        hint = f"use {successors}" if successors else hint
        raise ValueError(f"there is no plugin type {', '.join(lacking)}; {hint}")


class _PluginBuilder:
    def __init__(self, file: ConfigFile) -> None:
        self._file = file
        self._declared: dict[str, Plugin] = {}
        self._used: dict[str, Plugin] = {}
        self._defaults: dict[type[Plugin], Plugin] = {}
        self._warnings: list[str] = []
        for each in file.plugins:
            if (name := each.name or each.type) in self._declared:
                raise ValueError(f"two plugins are named {name}")
            with errors_about(f"plugin {name}"):
                self._declared[name] = converted(dict(each.parameters), TYPES[each.type])

    def config(self) -> Config:
        file = self._file
        handler = self._only(ProfileHandler, "profile handler") or ProfileHandler()
        profiles = self._profiles(handler)
        for name, plugin in self._declared.items():
            is_served = isinstance(plugin, StageHeadersHandler) and isinstance(handler, DisaggregationHandler)
            if is_served or isinstance(plugin, _SELF_STARTING):
                self._use(name, Plugin)
        named = file.flow_control.saturation_detector or file.saturation_detector
        detector = self._use(named.plugin_ref, SaturationDetector) if named else self._first(UtilizationDetector)
        detector, flow_control = detector or UtilizationDetector(), self._flow_control()
        named_parsers = file.request_handler.parsers or ([file.parser] if file.parser else [])
        parsers = [self._use(each.plugin_ref, prompts.BodyParser) for each in named_parsers]
        parsers = parsers or [prompts.OpenAiParser(), prompts.AnthropicParser()]
        tokens = self._tokens()
        metrics_source, reader, gpu_sources = self._readings()
        if flow_control and detector.needs and not reader:
            raise ValueError("flow control with no metrics-data-source needs a concurrency-detector")
        used = list(self._used.values())
        self._warnings += [
            f"the plugin {name} has no effect, since nothing in the config uses it"
            for name in self._declared
            if name not in self._used
        ]
        return Config(
            profiles=profiles,
            handler=handler,
            detector=detector,
            screeners=[each for each in used if isinstance(each, RolloutScreener)],
            admitters=[each for each in used if isinstance(each, ProbabilisticAdmitter)],
            observers=[each for each in used if isinstance(each, PickObserver)],
            prefix_deciders=[each for each in used if isinstance(each, PrefixDecider)],
            plugins=dict([*self._used.items(), *self._defaults.items()]),
            flow_control=flow_control,
            metrics_source=metrics_source,
            load_reader=reader,
            gpu_sources=gpu_sources,
            tokens=tokens,
            identity=next((each for each in used if isinstance(each, AgentIdentity)), None),
            reads_bodies=not all(isinstance(each, prompts.PassthroughParser) for each in parsers),
            strict_paths=tuple(path for each in parsers for path in each.PATHS),
            headers=frozenset(name.lower() for each in (*used, *([tokens] if tokens else [])) for name in each.headers),
            warnings=self._warnings,
        )

    def _use(self, name: str, kind: type[P]) -> P:
        """The plugin of that name or, with none, the default of the kind. It is in use, with all that it refers to."""
        found = name or self._default_name(kind)
        if found not in self._declared and name and name not in IMPLIED_TYPES:
            raise ValueError(f"no plugin is named {name}")
        plugin = self._used.get(found) or self._declared.get(found) or TYPES[found]()
        if not isinstance(plugin, kind):
            raise ValueError(f"plugin {found} is not {kind.ROLE}")
        if not name:
            self._defaults[kind] = plugin
        if found not in self._used:
            self._used[found] = plugin
            with errors_about(f"plugin {found}"):
                for reference in plugin.references:
                    self._use(*reference)
        return plugin

    def _default_name(self, kind: type[Plugin]) -> str:
        """The one that bears its type's name, else the first of its type, else the first of its kind."""
        usual = next(name for name in DEFAULT_TYPES if issubclass(TYPES[name], kind))
        names = [name for name, plugin in self._declared.items() if isinstance(plugin, kind)]
        return min(names, key=lambda n: (n != usual, not isinstance(self._declared[n], TYPES[usual])), default=usual)

    def _first(self, kind: type[P]) -> P | None:
        return next((self._use(name, kind) for name, each in self._declared.items() if isinstance(each, kind)), None)

    def _only(self, kind: type[P], what: str) -> P | None:
        names = [name for name, plugin in self._declared.items() if isinstance(plugin, kind)]
        if any(self._declared[name] != self._declared[names[0]] for name in names):
            raise ValueError(f"only one {what} is supported, and there are {', '.join(names)}")
        return self._first(kind)

    def _profiles(self, handler: ProfileHandler) -> dict[str, RoutingProfile]:
        steps = [ProfileStep(n) for n, each in self._declared.items() if isinstance(each, Filter | Scorer | Picker)]
        written = self._file.scheduling_profiles or [ProfileSection("default", tuple(steps))]
        sections = {each.name: each for each in written}
        if len(sections) < len(written):
            raise ValueError("two scheduling profiles have the same name")
        for name, plugin in self._declared.items():
            if missing := [each for each in plugin.profile_names if each not in sections]:
                raise ValueError(f"plugin {name}: there is no scheduling profile {missing[0]}")
        runnable = handler.runnable(list(sections))
        self._warnings += [f"no decider asks for the profile {name}" for name in sections if name not in runnable]
        return {name: self._profile(sections[name]) for name in runnable}

    def _profile(self, section: ProfileSection) -> RoutingProfile:
        steps = [(each.plugin_ref, self._use(each.plugin_ref, Plugin), each.weight) for each in section.plugins]
        pickers = [plugin for _, plugin, _ in steps if isinstance(plugin, Picker)]
        if len(pickers) > 1:
            raise ValueError("a profile can have only one picker")
        return RoutingProfile(
            filters=[(name, plugin) for name, plugin, _ in steps if isinstance(plugin, Filter)],
            scorers=[(name, plugin, weight) for name, plugin, weight in steps if isinstance(plugin, Scorer)],
            picker=pickers[0] if pickers else self._first(Picker) or scorers.MaxScorePicker(),
        )

    def _flow_control(self) -> FlowSettings | None:
        section = self._file.flow_control
        if self._file.has_flow_control:
            with errors_about("flowControl"):
                return flow_settings(section, self._use)
        if section != FlowSection(section.saturation_detector):
            self._warnings.append("no request waits in flow control without `featureGates: [flowControl]`")
        return None

    def _tokens(self) -> prompts.TokenProducer | None:
        """Call it once every user of tokens is known."""
        self._only(InFlightProducer, "inflight-load-producer")
        if counts := any(each.COUNTS_TOKENS for each in self._used.values()):
            is_named = self._use("", InFlightProducer).prefix_match_info_producer_name
            # A prompt's cached part is no load, wherever an index can tell it.
            if not is_named and any(isinstance(each, PrefixSource) for each in self._declared.values()):
                self._use("", PrefixSource)
        elif not any(isinstance(each, PrefixSource) for each in self._used.values()):
            return None
        declared = self._only(prompts.TokenProducer, "token-producer")
        if not any(isinstance(each, PreciseProducer) for each in self._used.values()):
            return declared or (prompts.TokenProducer() if counts else None)
        if declared and not declared.server:
            raise ValueError("a precise-prefix-cache-producer needs real tokens; give the token-producer a `vllm.url`")
        # With no address, the pool's own servers are asked.
        return declared or prompts.TokenProducer(vllm=prompts.RenderServer(url=""))

    def _readings(self) -> tuple[MetricsSource | None, LoadReader | None, list[GpuSource]]:
        """Call it once every user of readings is known."""
        metrics_source, extractor, gpu_sources = self._feeds()
        has_lora = any(isinstance(plugin, scorers.LoraScorer) for plugin in self._used.values())
        with errors_about(f"plugin {LOAD_PRODUCER}"):
            reader = LoadReader(extractor, reads_adapters=has_lora) if extractor else None
        produced = {GPU_UTILIZATION} if gpu_sources else set()
        if reader:
            produced |= {SERVER_LOAD, *(EndpointAttribute(LOAD_PRODUCER, name) for name in reader.attributes)}
        for name, plugin in self._used.items():
            with errors_about(f"plugin {name}"):
                _check_produced(plugin.needs, produced)
        return metrics_source, reader, gpu_sources

    def _feeds(self) -> tuple[MetricsSource | None, CoreExtractor | None, list[GpuSource]]:
        layer, feeds, gpu_sources = self._file.data_layer, [], []
        for feed in layer.sources:
            name, extractors = feed.plugin_ref, [each.plugin_ref for each in feed.extractors]
            if isinstance(self._use(name, Plugin), EndpointChanges):
                for each in extractors:
                    if not isinstance(self._declared.get(each), _FOLLOWERS):
                        raise ValueError(f"{each} is no plugin that takes changes of endpoints from {name}")
                continue
            source = self._use(name, Source)
            if len(extractors) != 1:
                raise ValueError(f"the source {name} must have one extractor")
            if isinstance(source, MetricsSource):
                feeds.append((source, self._use(extractors[0], CoreExtractor)))
            elif isinstance(source, GpuSource):
                self._use(extractors[0], GpuExtractor)
                gpu_sources.append(source)
        if len(feeds) > 1:
            raise ValueError("only one metrics-data-source is supported")
        if not feeds and layer.inject_defaults:
            feeds = [(self._first(MetricsSource) or MetricsSource(), self._first(CoreExtractor) or CoreExtractor())]
        return (*feeds[0], gpu_sources) if feeds else (None, None, gpu_sources)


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
