"""AppWrappers, which hold other objects whole."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.storage import Phase


class DeclaredPods(Part, frozen=True):
    replicas: Count = 1
    # Where the pod template is, such as `template.spec.template`.
    path: str = ""


class WrappedComponent(Part, frozen=True):
    template: Mapping[str, Any] = EMPTY
    pod_sets: tuple[DeclaredPods, ...] = ()


class AppWrapperSpec(Part, frozen=True):
    components: tuple[WrappedComponent, ...] = ()
    suspend: bool = False


class AppWrapper(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("workload.codeflare.dev/v1beta2",)

    spec: AppWrapperSpec = AppWrapperSpec()
    status: Phase = Phase()
