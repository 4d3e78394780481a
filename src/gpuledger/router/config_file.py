"""An EndpointPickerConfig as it is written."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import msgspec

from gpuledger.cluster.coerce import coerce, explain
from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.errors import InputError
from gpuledger.router.flow_settings import FlowSection, PluginRef
from gpuledger.router.plugins import Name, Number

T = TypeVar("T")

_GATE_VALUES = {
    "flowControl": ("", "true", "false"),
    "haPopulateNonLeaderDatastore": ("", "true", "false"),
    # It lets producers run, and here they always do.
    "prepareDataPlugins": ("", "true"),
}


class PluginDeclaration(CheckedPart, frozen=True):
    type: Name
    name: str = ""
    parameters: Mapping[str, Any] = EMPTY


class ProfileStep(PluginRef, frozen=True):
    weight: Number = 1


class ProfileSection(CheckedPart, frozen=True):
    name: str = ""
    plugins: tuple[ProfileStep, ...] = ()


class _Feed(PluginRef, frozen=True):
    extractors: tuple[PluginRef, ...] = ()


class _DataLayer(CheckedPart, frozen=True):
    sources: tuple[_Feed, ...] = ()
    inject_defaults: bool = True


class _RequestHandler(CheckedPart, frozen=True):
    parsers: tuple[PluginRef, ...] = ()


class ConfigFile(CheckedPart, frozen=True):
    api_version: Literal["llm-d.ai/v1", "llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"] = "llm-d.ai/v1"
    kind: str = ""
    plugins: tuple[PluginDeclaration, ...] = ()
    scheduling_profiles: tuple[ProfileSection, ...] = ()
    data_layer: _DataLayer = _DataLayer()
    flow_control: FlowSection = FlowSection()
    request_handler: _RequestHandler = _RequestHandler()
    feature_gates: tuple[str, ...] = ()
    # Where two of those used to be.
    saturation_detector: PluginRef | None = None
    parser: PluginRef | None = None

    @property
    def has_flow_control(self) -> bool:
        """Raises ValueError for a gate that is not known."""
        is_on = False
        for gate in self.feature_gates:
            name, _, value = gate.partition("=")
            if value.lower() not in _GATE_VALUES.get(name, ()):
                raise ValueError(f"the feature gate {gate} is unknown or not supported")
            is_on = value.lower() != "false" if name == "flowControl" else is_on
        return is_on


@contextmanager
def errors_about(place: str) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from error
    except (ValueError, InputError) as error:
        raise InputError(f"{place}: {error}") from error


def converted(data: Any, wanted: type[T]) -> T:
    unread: list[str] = []
    coerced = coerce(data, wanted, unread)
    if unread:
        raise ValueError(f"the field {unread[0]} is unknown or not supported")
    return msgspec.convert(coerced, wanted, strict=False)
