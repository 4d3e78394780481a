"""ConfigMaps, in which other projects' controllers keep their settings, and ours what must outlast a restart."""

from collections.abc import Mapping

from gpuledger.cluster.meta import EMPTY, Object


class ConfigMap(Object, frozen=True, kw_only=True):
    data: Mapping[str, str] = EMPTY
