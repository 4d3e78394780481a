"""Images, video and sound in a prompt: how many tokens each stands for, and which endpoint has encoded it."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import (
    TOKEN_BYTES,
    Count,
    EndpointState,
    InferenceRequest,
    PickObserver,
    PluginReference,
    Positive,
    PositiveAmount,
    RoutingCycle,
    Scorer,
)

VIDEO_HEADERS = ("x-llm-d-video-duration-seconds", "x-llm-d-video-resolution", "x-llm-d-video-fps")
# A short body could otherwise stand for a prompt of any size.
_MAX_MEDIA_TOKENS = 2**18
_MAX_ITEMS = 1024
# llm-d's guess at what one item takes of a server's encoder cache.
_ITEM_MIB = 2


class Resolution(CheckedPart, frozen=True):
    width: Positive = 640
    height: Positive = 360


class ByPixels(CheckedPart, frozen=True):
    # The pixels of one token.
    factor: Positive = 1024


class FixedImage(CheckedPart, frozen=True):
    static_token: Positive = 1


class ImageEstimate(CheckedPart, frozen=True):
    """Images are not decoded, so each is taken to have the default resolution."""

    mode: Literal["dynamic", "static"] = "dynamic"
    default_resolution: Resolution = Resolution()
    dynamic: ByPixels = ByPixels()
    static: FixedImage = FixedImage()

    @property
    def tokens(self) -> int:
        size = self.default_resolution
        return self.static.static_token if self.mode == "static" else size.width * size.height // self.dynamic.factor


class FixedFrame(CheckedPart, frozen=True):
    num_tokens_per_frame: Positive = 1


class FrameTokens(CheckedPart, frozen=True):
    mode: Literal["dynamic", "static"] = "dynamic"
    dynamic: ByPixels = ByPixels()
    static: FixedFrame = FixedFrame()


class SampledFrames(CheckedPart, frozen=True):
    sampleFPS: PositiveAmount = 1
    temporal_patch_size: Count = 1


class StridedFrames(CheckedPart, frozen=True):
    defaultSourceFPS: PositiveAmount = 24
    frame_stride: Positive = 1


class FrameCount(CheckedPart, frozen=True):
    mode: Literal["sampled", "strided"] = "sampled"
    min_frames: Count = 0
    max_frames: Count = 0
    sampled: SampledFrames = SampledFrames()
    strided: StridedFrames = StridedFrames()


class VideoEstimate(CheckedPart, frozen=True):
    default_resolution: Resolution = Resolution()
    default_duration: PositiveAmount = 10
    max_video_tokens: Count = 0
    tokens_per_frame: FrameTokens = FrameTokens()
    frames: FrameCount = FrameCount()

    def tokens(self, headers: Mapping[str, str]) -> int:
        seconds, resolution, rate = (headers.get(name, "") for name in VIDEO_HEADERS)
        (width, _, height), size = resolution.partition("x"), self.default_resolution
        pixels = _figure(width) * _figure(height) or size.width * size.height
        frames, each, is_sampled = self.frames, self.tokens_per_frame, self.frames.mode == "sampled"
        strided = (_figure(rate) or frames.strided.defaultSourceFPS) / frames.strided.frame_stride
        count = (_figure(seconds) or self.default_duration) * (frames.sampled.sampleFPS if is_sampled else strided)
        count = min(max(count, frames.min_frames), frames.max_frames or math.inf)
        count //= max(1, frames.sampled.temporal_patch_size) if is_sampled else 1
        per_frame = each.static.num_tokens_per_frame if each.mode == "static" else pixels // each.dynamic.factor
        return int(min(count * per_frame, self.max_video_tokens or math.inf))


class TokenEstimate(CheckedPart, frozen=True):
    image: ImageEstimate = ImageEstimate()
    video: VideoEstimate = VideoEstimate()


class _Content(msgspec.Struct, gc=False):
    """A message, or a part of one."""

    type: str | None = None
    content: str | list[msgspec.Raw] | None = None


class _Conversation(msgspec.Struct, gc=False):
    messages: list[_Content] = []
    input: str | list[_Content] = []


_CONVERSATION, _PART = msgspec.json.Decoder(_Conversation), msgspec.json.Decoder(_Content)
_KINDS = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("input_audio", "audio_url"), "sound"),
    "video_url": "video",
}
_MARKS = [f'"{name}"'.encode() for name in _KINDS]


def with_media(request: InferenceRequest, body: bytes, estimate: TokenEstimate) -> InferenceRequest:
    """In the prompt, each item becomes as many tokens as it stands for, which differ from any other item's."""
    prompt = request.prompt
    if not any(mark in prompt for mark in _MARKS):
        return request
    pieces, hashes, done, left = list[bytes](), set[int](), 0, _MAX_MEDIA_TOKENS
    for kind, item in _items(body):
        if len(pieces) >= 2 * _MAX_ITEMS or (at := prompt.find(item, done)) < 0:
            break
        tokens = {"image": estimate.image.tokens, "video": estimate.video.tokens(request.headers)}.get(kind, 0)
        # Nothing tells a sound's length, so it counts as an image.
        tokens = max(1, min(left, tokens or estimate.image.tokens))
        hashes.add(mark := hash(item))
        pieces += [prompt[done:at], (mark.to_bytes(8, signed=True) * tokens)[: tokens * TOKEN_BYTES]]
        done, left = at + len(item), left - tokens
    return request._replace(prompt=b"".join((*pieces, prompt[done:])), media=frozenset(hashes))


def _items(body: bytes) -> Iterator[tuple[str, bytes]]:
    """A body of another shape is the server's business."""
    with suppress(ValueError, RecursionError):
        conversation = _CONVERSATION.decode(body)
        for message in (*conversation.messages, *([] if isinstance(conversation.input, str) else conversation.input)):
            for part in message.content if isinstance(message.content, list) else ():
                if kind := _KINDS.get(_PART.decode(part).type or ""):
                    yield kind, bytes(part)


def _figure(text: str) -> float:
    """0 for anything but a positive number of a likely size."""
    with suppress(ValueError):
        return value if 0 < (value := float(text)) < 1e9 else 0
    return 0


class MediaCacheProducer(PickObserver, frozen=True):
    """Remembers which items each endpoint was last sent."""

    ROLE = "an mm-embeddings-cache-producer"
    COUNTS_TOKENS = True

    cacheSizeInMBPerServer: Count = 0
    # The same, as llm-d's sample spells it.
    cacheSizeInMB: Count = 0

    def held_by(self, endpoint: Endpoint, cycle: RoutingCycle) -> OrderedDict[int, None]:
        caches = cycle.context.state_of(self, WeakKeyDictionary[Endpoint, OrderedDict[int, None]])
        return caches.setdefault(endpoint, OrderedDict())

    def after_pick(self, cycle: RoutingCycle) -> None:
        most = (self.cacheSizeInMBPerServer or self.cacheSizeInMB or 4096) // _ITEM_MIB
        for encoder in (cycle.encoders or [cycle.prefill or cycle.destinations[0]]) if cycle.request.media else ():
            held = self.held_by(encoder, cycle)
            for item in cycle.request.media:
                held[item] = None
                held.move_to_end(item)
            while len(held) > most:
                held.popitem(last=False)


class MediaCacheScorer(Scorer, frozen=True):
    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference("", MediaCacheProducer)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        producer, media = cycle.context.plugin("", MediaCacheProducer), cycle.request.media
        return [len(producer.held_by(c.endpoint, cycle).keys() & media) / max(1, len(media)) for c in candidates]
