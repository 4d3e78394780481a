"""Run selectors on devices. Each is compiled once, and its answers are cached on the attributes that it reads."""

import re
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from gpuledger.cluster.devices import Attribute, Device, DeviceId, PoolSpec, ResourceSlice, SliceSpec, qualify
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.pools import Offer
from gpuledger.selection.library import environment, quantity_value, semver_value
from gpuledger.selection.syntax import for_runtime, names_read

MAX_SELECTOR_BYTES = 10 * 1024  # Kubernetes' own limit
_MAX_CACHED_ANSWERS = 100_000
_MIXED_NUMBERS = re.compile(r"'_[<>]=?_' applied to '\((u?int|double), (u?int|double)\)'")


class Failure(NamedTuple):
    """A selector that gave no answer."""

    expression: str
    cause: str
    # False where a real cluster would fail too; True where the limitation may be ours.
    unsupported: bool

    def __bool__(self) -> bool:
        return False


Answer: TypeAlias = bool | Failure


class Matcher:
    """One compiled selector."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.failure: Failure | None = None
        self.names: frozenset[str] | None = frozenset()
        self._answers: dict[Hashable, Answer] = {}
        if len(expression.encode()) > MAX_SELECTOR_BYTES:
            self.failure = Failure(expression[:200], f"it is longer than {MAX_SELECTOR_BYTES} bytes", unsupported=True)
            return
        self.names = names_read(expression)
        self._is_checked = True
        try:
            self._program = self._compile(for_runtime(expression))
        except RuntimeError as error:
            self.failure = Failure(expression, _cause(error), unsupported=True)

    def _compile(self, text: str) -> Any:
        try:
            return environment().compile(text)
        except RuntimeError as error:
            # The runtime compares numbers of different types, as Kubernetes does, but its checker refuses to.
            if not all(map(_MIXED_NUMBERS.search, re.findall("ERROR: .*", str(error)) or [""])):
                raise
        self._is_checked = False
        return environment().compile(text, disable_check=True)

    def __call__(self, offer: Offer) -> Answer:
        if self.failure is not None:
            return self.failure
        key = fingerprint(offer, self.names)
        answer = self._answers.get(key)
        if answer is None:
            if len(self._answers) >= _MAX_CACHED_ANSWERS:
                self._answers.clear()
            answer = self._answers[key] = self._evaluate(offer)
        return answer

    def _evaluate(self, offer: Offer) -> Answer:
        try:
            result = self._program.eval(data={"device": _device_value(offer)}).value()
        except ValueError as error:
            return Failure(self.expression, str(error), unsupported=False)
        except RuntimeError as error:
            return Failure(self.expression, _cause(error), unsupported=True)
        if isinstance(result, bool):
            return result
        is_error = isinstance(result, str) and result.partition(":")[0].isupper() and ":" in result
        cause = _cause(result) if is_error else "its result is not a bool"
        # The runtime names our function where it cannot take back what that returned, such as a duration.
        return Failure(self.expression, cause, unsupported=not self._is_checked or "<function" in str(result))


@lru_cache(maxsize=1024)
def matcher(expression: str) -> Matcher:
    return Matcher(expression)


def selects(expressions: Iterable[str], offer: Offer) -> Answer:
    """Selectors stop at the first that is not true, so a class shields a request's from other drivers' devices."""
    for expression in expressions:
        answer = matcher(expression)(offer)
        if answer is not True:
            return answer
    return True


def drivers_singled_out(expressions: Sequence[str], candidates: Iterable[str]) -> set[str]:
    """The candidates whose devices the selectors may accept, if they refuse any device of some other driver."""

    def refuses(driver: str) -> bool:
        slice_ = ResourceSlice(metadata=Metadata(), spec=SliceSpec(driver, PoolSpec("")))
        return selects(expressions, Offer(DeviceId(driver, "", ""), Device(""), slice_, "", ())) is False

    return {driver for driver in candidates if not refuses(driver)} if refuses("other.invalid") else set()


def names_read_by(expressions: Iterable[str]) -> frozenset[str] | None:
    names = [matcher(expression).names for expression in expressions]
    return None if None in names else frozenset().union(*filter(None, names))


def fingerprint(offer: Offer, names: frozenset[str] | None) -> Hashable:
    """Equal for two devices that no selector reading only `names` can tell apart."""
    device = offer.device
    attributes, capacity = device.attributes, device.capacity
    layout = (tuple(attributes), tuple(capacity))
    read_attributes, read_capacities = _keys_read(layout, names)
    return (
        offer.id.driver,
        device.allow_multiple_allocations,
        layout,
        *[attributes[key] for key in read_attributes],
        *[capacity[key].value.value for key in read_capacities],
    )


@lru_cache(maxsize=4096)
def _keys_read(layout: tuple[tuple[str, ...], ...], names: frozenset[str] | None) -> list[list[str]]:
    return [[key for key in keys if names is None or key.rpartition("/")[2] in names] for keys in layout]


def _device_value(offer: Offer) -> dict[str, Any]:
    device = offer.device
    return {
        "driver": offer.id.driver,
        "allowMultipleAllocations": device.allow_multiple_allocations,
        "attributes": _by_domain(offer, {name: _value(each) for name, each in device.attributes.items()}),
        "capacity": _by_domain(offer, {name: quantity_value(c.value.value) for name, c in device.capacity.items()}),
    }


def _by_domain(offer: Offer, values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    domains: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        if value is not None:
            domain, _, short_name = qualify(name, offer.id.driver).partition("/")
            domains.setdefault(domain, {})[short_name] = value
    return domains


def _value(attribute: Attribute) -> Any:
    if attribute.version is not None:
        return semver_value(attribute.version, normalize=True)
    if attribute.versions is not None:
        return [semver_value(each, normalize=True) for each in attribute.versions]
    for values in (attribute.strings, attribute.ints, attribute.bools):
        if values is not None:
            return list(values)
    return next((each for each in (attribute.string, attribute.integer, attribute.boolean) if each is not None), None)


def _cause(error: object) -> str:
    """The first line of the runtime's message, without its status code and its position in our rewritten text."""
    text = str(error).splitlines()[0].partition(": ")[2]
    if text.startswith("ERROR: <input>"):
        text = text.split(": ", 2)[2]
    return text.replace("Key not found in map :", "no such key:").partition(" (in container")[0]
