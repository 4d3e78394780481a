"""Read the model and the prompt from a request's body. The body itself is never changed."""

from typing import ClassVar

import msgspec

from gpuledger.router.plugins import InferenceRequest, Plugin


class BodyParser(Plugin, frozen=True):
    # How the paths end whose body must be JSON that names a model.
    PATHS: ClassVar[tuple[str, ...]] = ()


class OpenAiParser(BodyParser, frozen=True):
    PATHS = ("/completions", "/responses", "/embeddings")


class AnthropicParser(BodyParser, frozen=True):
    PATHS = ("/v1/messages", "/v1/messages/count_tokens")


class PassthroughParser(BodyParser, frozen=True):
    pass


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
