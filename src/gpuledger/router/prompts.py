"""Read the model and the prompt from a request's body. Only a rewrite of the model changes the body."""

from collections.abc import Sequence
from typing import ClassVar

import msgspec

from gpuledger.cluster.meta import CheckedPart
from gpuledger.cluster.times import parse_duration
from gpuledger.router.media import VIDEO_HEADERS, TokenEstimate
from gpuledger.router.plugins import InferenceRequest, Plugin


class BodyParser(Plugin, frozen=True):
    ROLE = "a parser"
    # How the paths end whose body must be JSON that names a model.
    PATHS: ClassVar[tuple[str, ...]] = ()


class OpenAiParser(BodyParser, frozen=True):
    PATHS = ("/completions", "/responses", "/embeddings")


class AnthropicParser(BodyParser, frozen=True):
    PATHS = ("/v1/messages", "/v1/messages/count_tokens")


class PassthroughParser(BodyParser, frozen=True):
    pass


class RenderServer(CheckedPart, frozen=True):
    """A vLLM that turns a request into tokens. With an empty URL, any of the pool."""

    url: str = "http://localhost:8000"
    timeout: str = "5s"
    mm_timeout: str = "30s"

    def __post_init__(self) -> None:
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("the url must start with http:// or https://")
        if not (parse_duration(self.timeout) and parse_duration(self.mm_timeout)):
            raise ValueError("a timeout cannot be 0")


class TokenProducer(Plugin, frozen=True):
    """Without a server, a token is four bytes of the prompt."""

    model_name: str = ""
    vllm: RenderServer | None = None
    estimate: TokenEstimate = TokenEstimate()

    @property
    def server(self) -> RenderServer | None:
        return self.vllm or (RenderServer() if self.model_name else None)

    @property
    def headers(self) -> Sequence[str]:
        return VIDEO_HEADERS


class _Body(msgspec.Struct, gc=False):
    """From `tools` on, in the order in which a model reads them. They stay JSON text, which is enough to hash."""

    model: str | None = None
    cache_salt: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    text: msgspec.Raw = msgspec.Raw()
    token_ids: msgspec.Raw = msgspec.Raw()
    input_ids: msgspec.Raw = msgspec.Raw()


_DECODER = msgspec.json.Decoder(_Body)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BOM = b"\xef\xbb\xbf"


def with_body(request: InferenceRequest, text: bytes, *, strict: bool) -> InferenceRequest:
    """Raises ValueError if `strict`. Otherwise a body that cannot be read is the server's business."""
    try:
        body = _DECODER.decode(text.removeprefix(_BOM))
    except (ValueError, RecursionError) as error:
        if strict:
            raise ValueError(f"the body is not a JSON request: {error}") from error
        return request
    if strict and not body.model:
        raise ValueError("the body names no model")
    parts = (body.tools, body.system, body.instructions, body.messages, body.prompt, body.input)
    prompt = b"".join((*parts, body.text, body.token_ids, body.input_ids))
    return request._replace(model=body.model or request.model, prompt=prompt, cache_salt=bytes(body.cache_salt))


def with_model(body: bytes, model: str) -> bytes:
    """Every other value stays as it was written. Raises ValueError for what is not a JSON object."""
    return msgspec.json.encode({**_FIELDS.decode(body.removeprefix(_BOM)), "model": model})
