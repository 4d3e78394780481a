"""Every plugin, under llm-d's name for its type."""

from gpuledger.router import affinity, detectors, filters, flow_policies, media, profiles, prompts, scorers, sessions
from gpuledger.router.bursts import BurstProducer
from gpuledger.router.kv_index import PreciseProducer
from gpuledger.router.pages import EndpointChanges, GpuExtractor, GpuSource, MetricsSource
from gpuledger.router.plugins import GPU_PRODUCER, LOAD_PRODUCER, InFlightProducer, Plugin
from gpuledger.router.prefix import PrefixProducer
from gpuledger.router.rollouts import RolloutScreener
from gpuledger.router.server_load import CoreExtractor
from gpuledger.router.topology import TopologyExtractor, TopologyFilter, TopologyScorer

TYPES: dict[str, type[Plugin]] = {
    "metrics-data-source": MetricsSource,
    LOAD_PRODUCER: CoreExtractor,
    "dcgm-data-source": GpuSource,
    GPU_PRODUCER: GpuExtractor,
    "endpoint-notification-source": EndpointChanges,
    "topology-extractor": TopologyExtractor,
    # Producers
    "approx-prefix-cache-producer": PrefixProducer,
    "precise-prefix-cache-producer": PreciseProducer,
    "burst-prefix-cache-producer": BurstProducer,
    "inflight-load-producer": InFlightProducer,
    "token-producer": prompts.TokenProducer,
    "mm-embeddings-cache-producer": media.MediaCacheProducer,
    "p2p-source-producer": affinity.PeerSourceProducer,
    # Filters
    "endpoint-attribute-filter": filters.AttributeFilter,
    "label-selector-filter": filters.SelectorFilter,
    "by-label-selector": filters.SelectorFilter,
    "by-label": filters.LabelFilter,
    "decode-filter": filters.DecodeFilter,
    "prefill-filter": filters.PrefillFilter,
    "encode-filter": filters.EncodeFilter,
    "utilization-filter": filters.UtilizationFilter,
    "prefix-cache-affinity-filter": affinity.PrefixAffinityFilter,
    "session-affinity-filter": sessions.SessionFilter,
    "topology-affinity-filter": TopologyFilter,
    # Scorers
    "endpoint-attribute-scorer": scorers.AttributeScorer,
    "queue-scorer": scorers.QueueScorer,
    "running-requests-size-scorer": scorers.RunningScorer,
    "kv-cache-utilization-scorer": scorers.KvCacheScorer,
    "lora-affinity-scorer": scorers.LoraScorer,
    "active-request-scorer": scorers.ActiveRequestScorer,
    "load-aware-scorer": scorers.LoadAwareScorer,
    "context-length-aware": scorers.ContextLengthScorer,
    "prefix-cache-scorer": affinity.PrefixScorer,
    "token-load-scorer": affinity.TokenLoadScorer,
    "lmetric-scorer": affinity.CostProductScorer,
    "no-hit-lru-scorer": affinity.NoHitScorer,
    "mm-embeddings-cache-scorer": media.MediaCacheScorer,
    "session-affinity-scorer": sessions.SessionScorer,
    "header-label-affinity-scorer": sessions.HeaderLabelScorer,
    "topology-affinity-scorer": TopologyScorer,
    # Pickers
    "max-score-picker": scorers.MaxScorePicker,
    "random-picker": scorers.RandomPicker,
    "weighted-random-picker": scorers.WeightedRandomPicker,
    # Profiles
    "single-profile-handler": profiles.ProfileHandler,
    "header-profile-handler": profiles.HeaderHandler,
    "header-phase-profile-handler": profiles.PhaseHeaderHandler,
    "data-parallel-profile-handler": profiles.DataParallelHandler,
    "disagg-profile-handler": profiles.DisaggregationHandler,
    "disagg-headers-handler": profiles.StageHeadersHandler,
    "prefill-header-handler": profiles.StageHeadersHandler,
    "always-disagg-pd-decider": profiles.StageDecider,
    "always-disagg-multimodal-decider": profiles.MediaDecider,
    "prefix-based-pd-decider": profiles.PrefixDecider,
    "disaggregatedset-rollout-screener": RolloutScreener,
    # Admission and flow control
    "utilization-detector": detectors.UtilizationDetector,
    "concurrency-detector": detectors.ConcurrencyDetector,
    "probabilistic-admitter": detectors.ProbabilisticAdmitter,
    "agent-identity": sessions.AgentIdentity,
    "fcfs-ordering-policy": flow_policies.OrderingPolicy,
    "edf-ordering-policy": flow_policies.DeadlineOrdering,
    "slo-deadline-ordering-policy": flow_policies.SloOrdering,
    "round-robin-fairness-policy": flow_policies.FairnessPolicy,
    "global-strict-fairness-policy": flow_policies.GlobalOrder,
    "program-aware-fairness": flow_policies.LeastServiceFairness,
    "static-usage-limit-policy": flow_policies.StaticLimit,
    "priority-holdback-policy": flow_policies.PriorityHoldback,
    "soft-reflective-ceiling-policy": flow_policies.ReflectiveCeiling,
    # Parsers
    "openai-parser": prompts.OpenAiParser,
    "anthropic-parser": prompts.AnthropicParser,
    "vllmhttp-parser": prompts.BodyParser,
    "sglanghttp-parser": prompts.BodyParser,
    "passthrough-parser": prompts.PassthroughParser,
}
# What a reference with no name gets where the config declares nothing of its kind.
DEFAULT_TYPES = (
    "approx-prefix-cache-producer",
    "inflight-load-producer",
    "topology-extractor",
    "mm-embeddings-cache-producer",
    "agent-identity",
)
# These can be named without being declared, as in llm-d.
IMPLIED_TYPES = (
    "utilization-detector",
    "fcfs-ordering-policy",
    "global-strict-fairness-policy",
    "static-usage-limit-policy",
)
