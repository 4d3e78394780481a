"""The metrics of model servers, in every spelling. Where a measure has several names, the first one found wins."""

from typing import NamedTuple


class Engine(NamedTuple):
    """A data-parallel server has one series of each for every engine or rank."""

    name: str
    waiting: tuple[str, ...]
    running: tuple[str, ...]
    # From 0 to 1.
    kv_usage: tuple[str, ...]
    # Its labels give the tokens in a block and the number of blocks. It has no `model_name`.
    cache_info: tuple[str, ...] = ()
    block_size_label: str = "block_size"
    block_count_label: str = "num_gpu_blocks"
    # Gauges, for a server that has no such labels.
    block_size: tuple[str, ...] = ()
    block_count: tuple[str, ...] = ()
    kv_tokens: tuple[str, ...] = ()
    # Its value is a time, and its labels list the adapters.
    lora: tuple[str, ...] = ()
    # Histograms: add `_sum` or `_count`.
    prompt_tokens: tuple[str, ...] = ()
    output_tokens: tuple[str, ...] = ()
    token_gaps: tuple[str, ...] = ()
    # Counters.
    prefix_hits: tuple[str, ...] = ()
    prefix_queries: tuple[str, ...] = ()
    requests: tuple[str, ...] = ()


def _spellings(*names: str) -> tuple[str, ...]:
    """SGLang's router, and some collectors, turn the colon into an underscore."""
    return (*names, *(name.replace(":", "_") for name in names))


def _counters(*names: str) -> tuple[str, ...]:
    return _spellings(*(name + suffix for name in names for suffix in ("_total", "")))


MODEL_LABEL = "model_name"

VLLM = Engine(
    "vllm",
    waiting=_spellings("vllm:num_requests_waiting"),
    running=_spellings("vllm:num_requests_running"),
    kv_usage=_spellings("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    cache_info=_spellings("vllm:cache_config_info"),
    lora=_spellings("vllm:lora_requests_info"),
    prompt_tokens=_spellings("vllm:request_prompt_tokens"),
    output_tokens=_spellings("vllm:request_generation_tokens"),
    token_gaps=_spellings("vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
    prefix_hits=_counters("vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits"),
    prefix_queries=_counters("vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries"),
    requests=_counters("vllm:request_success"),
)
SGLANG = Engine(
    "sglang",
    waiting=_spellings("sglang:num_queue_reqs"),
    running=_spellings("sglang:num_running_reqs"),
    kv_usage=_spellings("sglang:token_usage"),
    cache_info=_spellings("sglang:cache_config_info"),
    block_size_label="page_size",
    block_count_label="num_pages",
    kv_tokens=_spellings("sglang:max_total_num_tokens"),
    prompt_tokens=_spellings("sglang:prompt_tokens_histogram"),
    output_tokens=_spellings("sglang:generation_tokens_histogram"),
    token_gaps=_spellings("sglang:inter_token_latency_seconds"),
    prefix_hits=_counters("sglang:cached_tokens"),
    prefix_queries=_counters("sglang:prompt_tokens"),
    requests=_counters("sglang:num_requests"),
)
TRTLLM = Engine(
    "trtllm-serve",
    waiting=("trtllm_num_requests_waiting",),
    running=("trtllm_num_requests_running",),
    kv_usage=("trtllm_kv_cache_utilization",),
    block_size=("trtllm_kv_cache_tokens_per_block",),
    block_count=("trtllm_kv_cache_max_blocks",),
)
# With `--metrics`. Only its older releases say how full the cache is.
LLAMA_CPP = Engine(
    "llamacpp",
    waiting=_spellings("llamacpp:requests_deferred"),
    running=_spellings("llamacpp:requests_processing"),
    kv_usage=_spellings("llamacpp:kv_cache_usage_ratio"),
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TRTLLM, LLAMA_CPP)}

# Triton tells its measures apart by a label, so its names are written `name{label=value}`.
_REQUESTS, _BLOCKS = "nv_trt_llm_request_metrics", "nv_trt_llm_kv_cache_block_metrics"
TRITON_ENGINES = (
    Engine(
        "triton-tensorrt-llm",
        waiting=(_REQUESTS + "{request_type=waiting}",),
        running=(_REQUESTS + "{request_type=scheduled}",),
        kv_usage=(_BLOCKS + "{kv_cache_block_type=fraction}",),
        block_size=(_BLOCKS + "{kv_cache_block_type=tokens_per}",),
        block_count=(_BLOCKS + "{kv_cache_block_type=max}",),
    ),
    # Its count of executions only ever grows, so it says nothing of what is running.
    Engine("triton", waiting=("nv_inference_pending_request_count",), running=(), kv_usage=()),
)
