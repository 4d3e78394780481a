"""Read the model and the prompt from a request's body. Only a rewrite of the model changes the body."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import msgspec

from gpuledger.cluster.meta import CheckedPart
from gpuledger.cluster.times import parse_duration
from gpuledger.router.endpoints import PoolMember, joined
from gpuledger.router.filters import SelectorFilter
from gpuledger.router.media import VIDEO_HEADERS, TokenEstimate
from gpuledger.router.plugins import InferenceRequest, Plugin

_LOCAL_RENDERER = "http://localhost:8000"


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


class PortRule(CheckedPart, frozen=True):
    # That of a pod's first rank.
    base_port: Annotated[int, msgspec.Meta(ge=1, le=65500)]
    selector: SelectorFilter = SelectorFilter()


class RenderBalancer(CheckedPart, frozen=True):
    type: Literal["round-robin"] = "round-robin"


class RenderDiscovery(CheckedPart, frozen=True):
    """The pool's own servers render, in turn."""

    port_rules: tuple[PortRule, ...] = ()
    load_balancer: RenderBalancer = RenderBalancer()
    attempt_timeout: str = ""

    def __post_init__(self) -> None:
        if self.attempt_timeout and not parse_duration(self.attempt_timeout):
            raise ValueError("a timeout cannot be 0")

    def address_of(self, member: PoolMember) -> str:
        """Empty for a pod that no rule selects."""
        if not self.port_rules:
            return member.address
        rule = next((each for each in self.port_rules if each.selector.matches(member.labels)), None)
        return joined(member.ip, rule.base_port + member.rank) if rule else ""


class RenderServer(CheckedPart, frozen=True):
    """A vLLM that turns a request into tokens. With an empty URL, any of the pool."""

    url: str = _LOCAL_RENDERER
    timeout: str = "5s"
    mm_timeout: str = "30s"
    endpoint_discovery: RenderDiscovery | None = None
    # The renderer then leaves no room for the answer when it checks a prompt's length.
    prefill_only: bool = False
    # The renderer then leaves the tensors of images out of its answer.
    omitMMKwargs: bool = False
    # A request is never translated into a chat completion, which is what `legacy` asks for.
    messages_render_mode: Literal["auto", "native"] = "auto"
    responses_render_mode: Literal["auto", "native"] = "auto"

    def __post_init__(self) -> None:
        if self.endpoint_discovery and self.url not in ("", _LOCAL_RENDERER):
            raise ValueError("give a url or endpointDiscovery, not both")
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


def body_to_render(body: bytes, route: str, server: RenderServer, model: str) -> bytes:
    """The renderer's copy of a request. Raises ValueError for what is not a JSON object."""
    if not (model or server.prefill_only or server.omitMMKwargs):
        return body
    fields = _FIELDS.decode(body.removeprefix(_BOM))
    changes: dict[str, str | int | bool] = {"model": model} if model else {}
    # Where vLLM cuts a prompt short, it does so by the room that the answer needs.
    if server.prefill_only and bytes(fields.get("truncate_prompt_tokens", b"null")) == b"null":
        changes["max_output_tokens" if route == "/responses" else "max_tokens"] = 1
        changes |= {key: least for key, least in (("max_completion_tokens", 1), ("min_tokens", 0)) if key in fields}
    if server.omitMMKwargs and route != "/completions":
        # vLLM's present name for it, and its former one.
        changes |= {"mm_payload": "none", "return_mm_kwargs": False}
    return msgspec.json.encode({**fields, **changes})


def with_model(body: bytes, model: str) -> bytes:
    """Every other value stays as it was written. Raises ValueError for what is not a JSON object."""
    return msgspec.json.encode({**_FIELDS.decode(body.removeprefix(_BOM)), "model": model})
