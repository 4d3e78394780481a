"""A real llama-server on loopback, with SmolLM2-135M-Instruct. It needs the extra `llama`."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import urllib3

from tests.control_plane.admin import wait_for
from tests.control_plane.install import CACHE
from tests.control_plane.processes import free_port
from tests.needs import fetched, lacking

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_file():
    """Downloaded and converted once, into .cache."""
    if not (path := CACHE / "llama-models" / "smollm2-135m-f32.gguf").exists():
        try:
            from huggingface_hub import snapshot_download
        except ImportError:
            lacking("converting the model needs pip install '.[llama]'")
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"]))
        _convert(folder, partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def _convert(folder, path):
    """conda-forge's build has no converter."""
    import gguf
    import numpy
    import safetensors

    shape = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    writer.add_rope_freq_base(shape["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape["num_hidden_layers"])
    head_size = shape["hidden_size"] // shape["num_attention_heads"]
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        # A bfloat16 is the upper half of a float32.
        values = (numpy.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows, where the original rotates a head's two halves.
            values = values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        # In 32 bits, since conda-forge's build is slow to multiply a few tokens by 16-bit weights.
        writer.add_tensor(names.get_name(name, [".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaServer:
    """On one thread. Its slots and its cache of prompts are llama.cpp's defaults."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        words = ["--host", "127.0.0.1", "--port", str(self.port), "--threads", "1", "--ctx-size", "4096", "--metrics"]
        command = [fetched("llama") / "llama-server", "--model", model_file(), "--alias", "llama", "--offline", *words]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self.process = subprocess.Popen(
            command, env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}, **quiet
        )
        try:
            wait_for(self._is_ready, "llama-server")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None, "llama-server has stopped"
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"http://{self.address}/health", retries=False).status == 200
        return False


class ChatAnswer(NamedTuple):
    status: int
    # False for a stream that was cut off.
    is_whole: bool = False
    text: str = ""
    first_token_seconds: float | None = None
    # Of the prompt, as the server counts them.
    cached_tokens: int = 0
    read_tokens: int = 0


def chat(envoy, system, question, tokens=4):
    """One streamed request."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = json.dumps({"model": "llama", "messages": messages, "stream": True, "max_tokens": tokens, "temperature": 0})
    began = time.perf_counter()
    response = envoy.ask("POST", "/v1/chat/completions", body, preload_content=False)
    answer, rest = ChatAnswer(response.status), b""
    with suppress(urllib3.exceptions.ProtocolError):
        for block in response.stream() if response.status == 200 else ():
            *events, rest = (rest + block).split(b"\n\n")
            for event in events:
                answer = _with_event(answer, event.removeprefix(b"data: "), time.perf_counter() - began)
    return answer


def _with_event(answer, data, seconds):
    if data == b"[DONE]":
        return answer._replace(is_whole=True)
    event = json.loads(data)
    if text := event["choices"][0]["delta"].get("content"):
        answer = answer._replace(text=answer.text + text, first_token_seconds=answer.first_token_seconds or seconds)
    timings = event.get("timings")
    return answer._replace(cached_tokens=timings["cache_n"], read_tokens=timings["prompt_n"]) if timings else answer
