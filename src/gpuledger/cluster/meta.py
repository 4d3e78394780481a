"""What all objects have in common: metadata, owners and names.

Every type in `cluster` declares only the fields that some decision reads. The rest is skipped while decoding,
which is what makes large dumps quick to read.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar

from msgspec import Struct

# One shared default, where `{}` would allocate a dict for every absent field of every object.
EMPTY: Mapping[str, Any] = MappingProxyType({})


class Part(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """A piece of an object. Objects are trees, so the garbage collector need not track them."""


class CheckedPart(Part, frozen=True, forbid_unknown_fields=True):
    """A piece in which a field that we do not know could change an allocation. See `Object.unread_fields`."""


# No real name has this, so a pod that is only imagined never replaces one that exists.
NEW = " (new)"


class Ref(NamedTuple):
    """The name of an object. The namespace of a cluster-scoped one is empty."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Owner(Part, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()
    generation: int = 0

    @property
    def owner(self) -> Owner | None:
        """The controlling owner, or else the first."""
        for owner in self.owner_references:
            if owner.controller:
                return owner
        return self.owner_references[0] if self.owner_references else None


class Condition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""

    @property
    def is_true(self) -> bool:
        # YAML tools turn an unquoted True into a boolean, which comes back in lower case.
        return self.status.lower() == "true"


C = TypeVar("C", bound=Condition)


def condition(conditions: tuple[C, ...], type_: str) -> C | None:
    for each in conditions:
        if each.type == type_:
            return each
    return None


def holds(conditions: tuple[Condition, ...], *types: str) -> bool:
    """Whether a condition of one of these types is true."""
    return any(each.type in types and each.is_true for each in conditions)


class Object(Part, frozen=True, kw_only=True, tag_field="kind"):
    """A top-level object. Each subclass is named after its kind.

    Where two API groups have a kind of one name, the other class gets a name of its own and gives the real one as its
    `tag`. Inside gpuledger, `kind` is always the name of the class.
    """

    VERSIONS: ClassVar[tuple[str, ...]] = ("v1",)
    NAMESPACED: ClassVar[bool] = True

    api_version: str = ""
    metadata: Metadata
    # Paths of unknown fields that were found in a CheckedPart. Ours, not Kubernetes'.
    unread_fields: tuple[str, ...] = ()

    @classmethod
    def api_kind(cls) -> str:
        return str(cls.__struct_config__.tag)

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def ref(self) -> Ref:
        metadata = self.metadata
        # This is asked millions of times in a large plan, and calling `Ref` takes twice as long.
        return tuple.__new__(Ref, (metadata.namespace, metadata.name))

    def is_named_by(self, owner: Owner) -> bool:
        """Whether an owner reference means this very object, and not an earlier one of the same name."""
        uid = self.metadata.uid
        return (owner.kind, owner.name) == (api_kind_of(self), self.metadata.name) and (owner.uid or uid) == (
            uid or owner.uid
        )


class Other(Object, frozen=True, kw_only=True):
    """An object of a kind that we do not read. Only its metadata is kept."""

    real_kind: str

    @property
    def kind(self) -> str:
        return self.real_kind


def api_kind_of(obj: Object) -> str:
    return obj.real_kind if isinstance(obj, Other) else obj.api_kind()
