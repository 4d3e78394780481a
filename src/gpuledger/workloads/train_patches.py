"""Merge a patch into a JobSet template, as Kubernetes' strategic merge does for the fields that may be patched."""

from collections.abc import Iterable

from gpuledger.workloads.json_types import Json

# Lists whose entries are matched by a key. Every other list is replaced whole.
_MERGED_ENTRIES = {
    "replicatedJobs": "name",
    "containers": "name",
    "initContainers": "name",
    "volumeMounts": "mountPath",
}
# Half of one of these beside half of another, as a `value` beside a `valueFrom`, would be invalid.
_REPLACED_ENTRIES = ("env", "imagePullSecrets", "resourceClaims", "schedulingGates")


def merge(target: Json, patch: Json) -> None:
    """`target` is changed, and may come to share parts of `patch`."""
    for key, new in patch.items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            merge(old, new)
        elif not (isinstance(old, list) and isinstance(new, list)):
            target[key] = new
        elif key in _REPLACED_ENTRIES:
            put_entries(target, key, new)
        elif key in _MERGED_ENTRIES or key == "volumes":
            for entry in new:
                _merge_entry(old, entry, key)
        else:
            target[key] = new


def put_entries(parent: Json, key: str, entries: Iterable[Json], by: str = "name") -> None:
    """Each entry replaces its namesake where that stands, or else goes last."""
    new = {entry[by]: entry for entry in entries}
    if new:
        kept = [new.get(each.get(by), each) for each in parent.get(key, [])]
        present = {each.get(by) for each in kept}
        parent[key] = kept + [entry for name, entry in new.items() if name not in present]


def named(entries: Iterable[Json], name: str | int, by: str = "name") -> Json | None:
    return next((each for each in entries if each.get(by) == name), None)


def _merge_entry(entries: list[Json], new: Json, key: str) -> None:
    by = _MERGED_ENTRIES.get(key, "name")
    old = named(entries, new.get(by, ""), by)
    if old is None:
        entries.append(new)
        return
    if key == "volumes" and new.keys() - {"name"}:
        # A volume has one source, so one of another type takes the old one's place.
        for source in old.keys() - new.keys():
            del old[source]
    merge(old, new)
