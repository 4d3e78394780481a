"""Gathers the objects of any number of documents, whatever lists they come in."""

from typing import Any, NamedTuple

from gpuledger.cluster.decode import KINDS, Document, convert, gap_for, letters
from gpuledger.cluster.gaps import SNAPSHOT_VERSION, Gap
from gpuledger.cluster.meta import Object
from gpuledger.errors import InputError

MAX_NESTED_LISTS = 10


class ListType(NamedTuple):
    """What the items of a typed list, such as a PodList, leave unsaid."""

    kind: str = ""
    api_version: str = ""

    @classmethod
    def of(cls, kind: object, api_version: object) -> "ListType":
        if isinstance(kind, str) and kind.endswith("List") and kind != "List":
            return cls(kind.removesuffix("List"), api_version if isinstance(api_version, str) else "")
        return UNTYPED


UNTYPED = ListType()


class Collector:
    def __init__(self, *, as_written: bool = False) -> None:
        """With `as_written` it gathers `documents` in place of `objects`, for a caller that needs all their fields."""
        self.as_written = as_written
        self.documents: list[Document] = []
        self.objects: list[Object] = []
        # Each source, with where its objects are among them.
        self.parts: list[tuple[str, slice]] = []
        self.has_snapshot = False
        self.taken_at = ""
        self._gaps: list[Gap] = []
        # By kind: where a page was seen that promises more, or None once a last page was.
        self._open_pages: dict[str, str | None] = {}
        self._source = ""
        self._recognised = 0

    @property
    def gaps(self) -> list[Gap]:
        return self._gaps + [
            Gap(f"{place}: the list is one page of several, and its last page is missing", kind or None)
            for kind, place in self._open_pages.items()
            if place and kind in (*KINDS, "")
        ]

    def begin(self, source: str) -> None:
        self._source, self._recognised = source, 0

    def end(self) -> None:
        self.parts.append((self._source, slice(self.parts[-1][1].stop if self.parts else 0, len(self.objects))))
        if not self._recognised:
            raise InputError("it holds no Kubernetes object; make one with `kubectl get ... -o json` or `-o yaml`")

    def add_objects(self, objects: list[Object]) -> None:
        self.objects += objects
        self._recognised += len(objects)

    def add_list(self, kind: object, metadata: object, schema_version: object) -> None:
        """A List is itself a Kubernetes object, so an empty one is a valid input."""
        if schema_version is not None and str(schema_version) != str(SNAPSHOT_VERSION):
            raise InputError(f"it is a snapshot of version {schema_version}, which needs a newer gpuledger")
        self.has_snapshot |= schema_version is not None
        if schema_version is not None and isinstance(metadata, dict):
            self.taken_at = str(metadata.get("creationTimestamp") or "")
        if isinstance(kind, str) and kind.endswith("List"):
            self._recognised += 1
            of = kind.removesuffix("List")
            if isinstance(metadata, dict) and metadata.get("continue"):
                self._open_pages.setdefault(of, self._source)
            elif of:
                self._open_pages[of] = None

    def add_data(self, data: Any, place: str, of: ListType = UNTYPED, depth: int = 0) -> None:
        """Take in a document or an item, as plain data."""
        if data is None or data == {}:
            return
        if depth > MAX_NESTED_LISTS:
            raise InputError(f"{place}: Lists are nested deeper than the limit of {MAX_NESTED_LISTS}")
        if isinstance(data, list):
            data = {"items": data}
        where = f"{self._source}: {place}"
        if not isinstance(data, dict):
            message = f"{where}: {str(data)[:60]!r} is not an object, and was left out"
            self._gaps.append(Gap(message, None if "metadata" in str(data) else "", place))
            return
        kind, api_version = data.get("kind") or of.kind, data.get("apiVersion") or of.api_version
        if (isinstance(kind, str) and kind.endswith("List") and "spec" not in data) or (not kind and "items" in data):
            self._add_items(data, place, depth)
        elif isinstance(kind, str) and letters(kind).endswith("list") and "items" in data and "spec" not in data:
            raise InputError(f"{place}: the kind of this List is misspelt as {kind!r}")
        elif kind == "Status" and data.get("status") == "Failure":
            raise InputError(f"{place}: it is the API server's error, not objects: {data.get('message')}")
        elif kind == "Table" and "rows" in data:
            raise InputError(f"{place}: it is a Table; ask the API server for objects, with `kubectl get -o json`")
        elif not (kind and isinstance(kind, str) and isinstance(api_version, str)):
            cause = "its kind or apiVersion is not text" if kind else "it has no kind"
            could_hold = not data.keys().isdisjoint(("metadata", "spec", "object"))
            gap = gap_for(data, "", where, cause)
            self._gaps.append(gap if could_hold else Gap(gap.message, "", gap.object))
        else:
            self._recognised += bool(api_version or kind in KINDS)
            if self.as_written:
                self.documents.append(Document(data, kind, api_version, where))
            elif isinstance(found := convert(data, kind=kind, api_version=api_version, place=where), Gap):
                self._gaps.append(found)
            elif found is not None:
                self.objects.append(found)

    def _add_items(self, data: dict[str, Any], place: str, depth: int) -> None:
        items = data.get("items") or []
        if not isinstance(items, list):
            raise InputError(f"{place}: `items` is not a list")
        self.add_list(data.get("kind"), data.get("metadata"), data.get("schemaVersion"))
        of = ListType.of(data.get("kind"), data.get("apiVersion"))
        for at, item in enumerate(items):
            self.add_data(item, f"{place}, item {at + 1}", of, depth + 1)
