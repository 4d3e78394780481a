"""A stand-in for one vLLM pod. Its figures are attributes that a test may set at any time."""

import json
import threading

from tests.control_plane.stand_in import StandIn, series

_TOKEN_SECONDS = 0.02


class ModelServer(StandIn):
    """Every answer names the server in its `x-served-by` header."""

    def __init__(self, host="127.0.0.1", port=0, *, model="llama", **figures):
        super().__init__(host, port)
        self.model = model
        # Each of these three is the same on every engine.
        self.waiting, self.running, self.kv_usage = 0, 0, 0.0
        self.engines = 1
        self.block_size, self.blocks = 16, 10_000
        # Each completion adds to the counters as a request of this size. `finish` does so with no request.
        self.prompt_tokens, self.output_tokens, self.hit_rate = 1000, 200, 0.0
        self.adapters, self.max_adapters = (), 4
        # Added to every series, as Prometheus adds `namespace` and `pod`.
        self.labels = {}
        for name, value in figures.items():
            assert hasattr(self, name), name
            setattr(self, name, value)
        # The headers and the body of each request.
        self.received = []
        # The bodies that it was asked to render. A token is a byte of the prompt.
        self.rendered, self.can_render = [], True
        # While it is cleared, a streamed answer stops after its first chunk.
        self.flowing = threading.Event()
        self.flowing.set()
        self.finished = self._prompt_sum = self._output_sum = self._hits = 0
        self._lock = threading.Lock()

    def finish(self, requests=1):
        with self._lock:
            self.finished += requests
            self._prompt_sum += requests * self.prompt_tokens
            self._output_sum += requests * self.output_tokens
            self._hits += requests * self.prompt_tokens * self.hit_rate

    def page(self):
        lines = []

        def family(name, kind, samples, **more):
            lines.append(f"# HELP vllm:{name} Made up.\n# TYPE vllm:{name} {kind}\n")
            for engine in range(self.engines):
                labels = {"engine": engine, **(more or {"model_name": self.model}), **self.labels}
                for suffix, value in samples.items():
                    # The first engine has done all the work so far.
                    lines.append(series(f"vllm:{name}{suffix}", labels, value if kind == "gauge" or not engine else 0))

        family("num_requests_running", "gauge", {"": self.running})
        family("num_requests_waiting", "gauge", {"": self.waiting})
        family("kv_cache_usage_perc", "gauge", {"": self.kv_usage})
        family("cache_config_info", "gauge", {"": 1}, block_size=self.block_size, num_gpu_blocks=self.blocks)
        adapters = {"running_lora_adapters": ",".join(self.adapters), "waiting_lora_adapters": ""}
        family("lora_requests_info", "gauge", {"": 1.7e9}, max_lora=self.max_adapters, **adapters)
        family("prefix_cache_queries_total", "counter", {"": self._prompt_sum})
        family("prefix_cache_hits_total", "counter", {"": self._hits})
        family("request_success_total", "counter", {"": self.finished}, model_name=self.model, finished_reason="stop")
        family("request_prompt_tokens", "histogram", {"_sum": self._prompt_sum, "_count": self.finished})
        family("request_generation_tokens", "histogram", {"_sum": self._output_sum, "_count": self.finished})
        gaps = {"_sum": self._output_sum * _TOKEN_SECONDS, "_count": self._output_sum}
        family("inter_token_latency_seconds", "histogram", gaps)
        return "".join(lines)

    def get(self, exchange):
        if exchange.path == "/v1/models":
            exchange.answer(json.dumps({"data": [{"id": self.model}]}).encode(), headers={"x-served-by": self.address})
        else:
            super().get(exchange)

    def post(self, exchange):
        body = exchange.body()
        if exchange.path.endswith("/render"):
            self.rendered.append(request := json.loads(body))
            tokens = [{"token_ids": list(request["prompt"].encode())}]
            exchange.answer(json.dumps(tokens).encode(), 200 if self.can_render else 500)
            return
        self.received.append((exchange.headers, body))
        self.finish()
        if b'"stream": true' in body:
            exchange.answer(self._events(), headers={"x-served-by": self.address, "Content-Type": "text/event-stream"})
        else:
            usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.output_tokens}
            answer = json.dumps(
                {"object": "text_completion", "model": self.model, "usage": usage, "choices": [{"text": "ok"}]}
            )
            exchange.answer(answer.encode(), headers={"x-served-by": self.address, "Content-Type": "application/json"})

    def _events(self):
        for token in range(5):
            yield b'data: {"choices": [{"text": "%d"}]}\n\n' % token
            self.flowing.wait(60)
        yield b"data: [DONE]\n\n"
