"""A cloud behind Cluster Autoscaler's `externalgrpc` protocol, on loopback.

It uses upstream's names for messages and fields. Where EXTERNALGRPC_DESCRIPTORS names a descriptor set, which protoc
has compiled from upstream's own externalgrpc.proto and Kubernetes' core/v1/generated.proto, it is built from that.
"""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import grpc
import trustme
from google.protobuf import descriptor_pb2, message_factory

from gpuledger.nodes.providers.grpc_messages import message_classes
from tests import builders as b
from tests.control_plane.clouds import Cloud

PACKAGE = "clusterautoscaler.cloudprovider.v1.externalgrpc"
METHODS = (
    *("Refresh", "GPULabel", "NodeGroups", "NodeGroupForNode", "NodeGroupTargetSize", "NodeGroupNodes"),
    *("NodeGroupTemplateNodeInfo", "NodeGroupGetOptions", "NodeGroupIncreaseSize", "NodeGroupDecreaseTargetSize"),
    "NodeGroupDeleteNodes",
)
_RESOURCES = {b.NVIDIA: b.GPU, "gpu.amd.com": "amd.com/gpu"}
_TIMES = ("scaleDownUnneeded", "scaleDownUnready", "MaxNodeProvision")


def _numbered(text):
    """Fields as `name:type`, numbered from 1. A dash is a number that is not used."""
    fields = enumerate(text.split(), 1)
    return {each.partition(":")[0]: (number, each.partition(":")[2]) for number, each in fields if each != "-"}


@cache
def _messages(is_old):
    if path := os.environ.get("EXTERNALGRPC_DESCRIPTORS"):
        found = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(Path(path).read_bytes()).file)
        return {
            name.rpartition(".")[2]: each
            for name, each in found.items()
            if name.startswith((PACKAGE, "k8s.io.api.core"))
        }
    old = " ".join(f"{name}Time:Nanoseconds" if is_old else "-" for name in _TIMES)
    new = "" if is_old else " ".join(f"{name}Duration:Seconds" for name in _TIMES)
    thresholds = "scaleDownUtilizationThreshold:double scaleDownGpuUtilizationThreshold:double"
    by_id = [f"NodeGroup{each}Request" for each in ("TargetSize", "Nodes", "TemplateNodeInfo")]
    changes = ("NodeGroupIncreaseSizeRequest", "NodeGroupDecreaseTargetSizeRequest")
    table = {f"{method}{part}": "" for method in METHODS for part in ("Request", "Response")}
    table |= dict.fromkeys(by_id, "id:string") | dict.fromkeys(changes, "delta:int32 id:string")
    table |= {
        "GPULabelResponse": "label:string",
        "NodeGroup": "id:string minSize:int32 maxSize:int32",
        "NodeGroupsResponse": "nodeGroups:[NodeGroup]",
        "ExternalGrpcNode": "providerID:string name:string labels:{string} annotations:{string}",
        "NodeGroupForNodeRequest": "node:ExternalGrpcNode",
        "NodeGroupForNodeResponse": "nodeGroup:NodeGroup",
        "NodeGroupTargetSizeResponse": "targetSize:int32",
        "NodeGroupDeleteNodesRequest": "nodes:[ExternalGrpcNode] id:string",
        "InstanceErrorInfo": "errorCode:string errorMessage:string instanceErrorClass:int32",
        "InstanceStatus": "instanceState:int32 errorInfo:InstanceErrorInfo",
        "Instance": "id:string status:InstanceStatus",
        "NodeGroupNodesResponse": "instances:[Instance]",
        "NodeGroupTemplateNodeInfoResponse": "nodeInfo:Node" if is_old else "- nodeBytes:bytes",
        "Nanoseconds": "duration:int64",
        "Seconds": "seconds:int64 nanos:int32",
        "Options": f"{thresholds} {old} zeroOrMaxNodeScaling:bool ignoreDaemonSetsUtilization:bool {new}",
        "NodeGroupAutoscalingOptionsRequest": "id:string defaults:Options",
        "NodeGroupAutoscalingOptionsResponse": "nodeGroupAutoscalingOptions:Options",
        "ObjectMeta": f"name:string {'- ' * 9} labels:{{string}} annotations:{{string}}",
        "Taint": "key:string value:string effect:string",
        "NodeSpec": "- - - - taints:[Taint]",
        "Quantity": "string:string",
        "NodeStatus": "capacity:{Quantity} allocatable:{Quantity}",
        "Node": "metadata:ObjectMeta spec:NodeSpec status:NodeStatus",
    }
    return message_classes({name: _numbered(text) for name, text in table.items()})


@contextmanager
def grpc_provider(folder, admin=None, *, is_old=False, tls=True):
    """`is_old` gives the protocol as it was before Cluster Autoscaler 1.35."""
    cloud, server = GrpcCloud(admin, _messages(is_old)), grpc.server(ThreadPoolExecutor(4))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(f"{PACKAGE}.CloudProvider", cloud.handlers())]
    )
    if tls:
        authority = trustme.CA()
        own, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
        pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
        )
        for name, pem in (
            ("cacert", authority.cert_pem),
            ("key", client.private_key_pem),
            ("cert", client.cert_chain_pems[0]),
        ):
            pem.write_to_path(folder / name)
            cloud.config[name] = str(folder / name)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    cloud.config_file = folder / "cloud-config.yaml"
    cloud.configure(address=f"127.0.0.1:{port}", grpc_timeout="1m")
    server.start()
    try:
        with cloud:
            yield cloud
    finally:
        server.stop(0)


class GrpcCloud(Cloud):
    def __init__(self, admin, messages):
        super().__init__(admin)
        self._messages = messages
        self.config, self.config_file = {}, None
        self.groups = {}
        # The method of every call. By method, what runs first in its next calls, given the call's context.
        self.calls, self.before = [], {}
        # While set, a group that is sold out has instances with errors. Otherwise it refuses to grow.
        self.lists_failures = True
        self._ids = itertools.count()

    @property
    def flags(self):
        return "--cloud-provider=externalgrpc", f"--cloud-config={self.config_file}"

    def configure(self, **changes):
        self.config = {key: value for key, value in (self.config | changes).items() if value is not None}
        self.config_file.write_text(json.dumps(self.config))

    def add_group(self, name, hardware, *, size=0, least=0, most=10, taints=(), options=None):
        units = hardware.units or {_RESOURCES[hardware.driver]: len(hardware.devices)}
        amounts = {key: {"string": str(n)} for key, n in ({"cpu": hardware.cpu, "memory": "512Gi"} | units).items()}
        labels = {"kubernetes.io/hostname": "any"} | (
            {"gpuledger/dra-driver": hardware.driver} if hardware.driver else {}
        )
        node = {
            "metadata": {"name": "any", "labels": labels},
            "spec": {"taints": taints},
            "status": {"capacity": amounts},
        }
        self.hardware[name] = hardware
        self.groups[name] = {"bounds": (least, most), "node": node, "options": options, "size": 0, "instances": {}}
        self.grow(name, size)

    def size(self, name):
        return self.groups[name]["size"]

    def instances(self):
        return {
            each: name for name, group in self.groups.items() for each, error in group["instances"].items() if not error
        }

    def handlers(self):
        def handler(method):
            name = "NodeGroupAutoscalingOptions" if method == "NodeGroupGetOptions" else method
            request, answer = self._messages[f"{name}Request"], self._messages[f"{name}Response"]
            serve = partial(self._serve, method, answer)
            return grpc.unary_unary_rpc_method_handler(serve, request.FromString, answer.SerializeToString)

        return {method: handler(method) for method in METHODS}

    def _serve(self, method, answer, request, context):
        self.calls.append(method)
        if self.before.get(method):
            self.before[method].pop(0)(context)
        with self._lock:
            if self._is_throttled():
                context.abort(grpc.StatusCode.UNAVAILABLE, "too many calls")
            return answer(**getattr(self, method)(request, context) or {})

    def grow(self, name, count):
        group = self.groups[name]
        group["size"] += count
        for _ in range(count):
            is_sold_out = sum(not error for error in group["instances"].values()) >= self.stock.get(name, group["size"])
            group["instances"][f"cloud://zone/vm-{next(self._ids)}"] = "SOLD_OUT" if is_sold_out else ""

    def Refresh(self, request, context):
        pass

    def GPULabel(self, request, context):
        return {"label": "cloud.example/gpu"}

    def NodeGroups(self, request, context):
        bounds = {name: group["bounds"] for name, group in self.groups.items()}
        return {
            "nodeGroups": [{"id": name, "minSize": least, "maxSize": most} for name, (least, most) in bounds.items()]
        }

    def NodeGroupForNode(self, request, context):
        return {"nodeGroup": {"id": self.instances().get(request.node.providerID.removesuffix("/node"), "")}}

    def NodeGroupTargetSize(self, request, context):
        return {"targetSize": self.size(request.id)}

    def NodeGroupNodes(self, request, context):
        def status(error):
            return (
                {"instanceState": 2, "errorInfo": {"errorCode": error, "instanceErrorClass": 1}}
                if error
                else {"instanceState": 1}
            )

        return {
            "instances": [{"id": key, "status": status(e)} for key, e in self.groups[request.id]["instances"].items()]
        }

    def NodeGroupTemplateNodeInfo(self, request, context):
        node = self._messages["Node"](**self.groups[request.id]["node"])
        is_old = "nodeInfo" in self._messages["NodeGroupTemplateNodeInfoResponse"].DESCRIPTOR.fields_by_name
        return {"nodeInfo": node} if is_old else {"nodeBytes": node.SerializeToString()}

    def NodeGroupGetOptions(self, request, context):
        """Its own are in seconds, by how the names of times begin."""
        if (own := self.groups[request.id]["options"]) is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no options")
        options = request.defaults
        for name, value in own.items():
            if hasattr(options, f"{name}Time"):
                getattr(options, f"{name}Time").duration = value * 10**9
            elif name in _TIMES:
                getattr(options, f"{name}Duration").seconds = value
            else:
                setattr(options, name, value)
        return {"nodeGroupAutoscalingOptions": options}

    def NodeGroupIncreaseSize(self, request, context):
        size = self.size(request.id) + request.delta
        if request.delta <= 0 or size > self.groups[request.id]["bounds"][1]:
            context.abort(grpc.StatusCode.UNKNOWN, "size increase too large")
        if size > self.stock.get(request.id, size) and not self.lists_failures:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "sold out")
        self.grow(request.id, request.delta)

    def NodeGroupDecreaseTargetSize(self, request, context):
        group = self.groups[request.id]
        if request.delta >= 0 or group["size"] + request.delta < len(group["instances"]):
            context.abort(grpc.StatusCode.UNKNOWN, "attempt to delete existing nodes")
        group["size"] += request.delta

    def NodeGroupDeleteNodes(self, request, context):
        group = self.groups[request.id]
        for provider_id in (node.providerID.removesuffix("/node") for node in request.nodes):
            if group["instances"].pop(provider_id, None) is None:
                context.abort(grpc.StatusCode.UNKNOWN, "it belongs to another group")
            group["size"] -= 1
