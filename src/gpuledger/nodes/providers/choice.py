"""Which provider the flags name, and its groups."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from gpuledger.errors import InputError
from gpuledger.nodes.provider import CloudProvider
from gpuledger.nodes.settings import Range, parse_range
from gpuledger.policy.node_groups import GroupOptions


def _no_writes() -> NoReturn:
    raise AssertionError("this provider was made for reading")


class ProviderChoice(NamedTuple):
    name: str
    cloud_config: str | None
    discovery: Sequence[str]
    nodes: Sequence[str]

    @property
    def is_cloud(self) -> bool:
        return self.name != "clusterapi"

    def check(self) -> None:
        if self.nodes and self.name != "aws":
            raise InputError(f"--nodes is for --cloud-provider=aws; {self.name} has the bounds of its groups itself")
        if self.name == "aws":
            if not (_tags(self.discovery) | _bounds(self.nodes)):
                raise InputError("--cloud-provider=aws needs --node-group-auto-discovery=asg:tag=KEY, or --nodes")
        elif self.name == "externalgrpc":
            if self.discovery:
                raise InputError("--node-group-auto-discovery is for the provider's own process; use --node-group")
            if not self.cloud_config:
                raise InputError("--cloud-provider=externalgrpc needs --cloud-config, a file with its address")

    def cloud(self, defaults: GroupOptions, permit: Callable[[], float] = _no_writes) -> CloudProvider:
        """`permit` is asked before every write."""
        try:
            if self.name == "aws":
                from gpuledger.nodes.providers.aws import Aws
                from gpuledger.nodes.providers.aws_client import AwsClient

                return Aws(AwsClient(self.cloud_config, permit), _tags(self.discovery), _bounds(self.nodes))
            from gpuledger.nodes.providers.external_grpc import ExternalGrpc
            from gpuledger.nodes.providers.grpc_client import GrpcClient
        except ImportError as error:
            raise InputError(f"this provider needs an extra; in a clone, run pip install '.[{self.name}]'") from error
        return ExternalGrpc(GrpcClient(self.cloud_config or ""), defaults, permit)


def _tags(flags: Sequence[str]) -> dict[str, str]:
    """As in Cluster Autoscaler, a group must have the tags of all the flags."""
    found: dict[str, str] = {}
    for text in flags:
        items = [item.partition("=") for item in text.removeprefix("asg:tag=").split(",")]
        if not (text.startswith("asg:tag=") and all(key for key, _, _ in items)):
            example = "asg:tag=k8s.io/cluster-autoscaler/enabled,k8s.io/cluster-autoscaler/CLUSTER"
            raise InputError(f"--node-group-auto-discovery: {text!r} must be like {example}")
        found |= {key: value for key, _, value in items}
    return found


def _bounds(flags: Sequence[str]) -> dict[str, Range]:
    found = {}
    for text in flags:
        if not (match := re.fullmatch(r"([^:]*:[^:]*):(.{1,255})", text)):
            raise InputError(f"--nodes: {text!r} must be MIN:MAX:NAME")
        found[match[2]] = parse_range("--nodes", match[1])
    return found
