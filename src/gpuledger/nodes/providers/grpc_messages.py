"""The parts of Cluster Autoscaler's `externalgrpc` messages that we send and read, by their field numbers.

Only the numbers and types reach the wire. So messages of one shape are one message here, an enum is a number, and a
Node is read from bytes whether it was sent as a message or as bytes.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider"
CREATING, DELETING = 2, 3

# By message and field: its number and type. `[T]` is a list, and `{T}` a map from text.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Empty": {},
    "Text": {"text": (1, "string")},
    "Size": {"size": (1, "int32")},
    "Group": {"id": (1, "string"), "min_size": (2, "int32"), "max_size": (3, "int32")},
    "Groups": {"groups": (1, "[Group]")},
    "NamedNode": {
        "provider_id": (1, "string"),
        "name": (2, "string"),
        "labels": (3, "{string}"),
        "annotations": (4, "{string}"),
    },
    "NodeQuestion": {"node": (1, "NamedNode")},
    "GroupAnswer": {"group": (1, "Group")},
    "Change": {"delta": (1, "int32"), "id": (2, "string")},
    "Deletion": {"nodes": (1, "[NamedNode]"), "id": (2, "string")},
    "Error": {"code": (1, "string"), "message": (2, "string")},
    "Status": {"state": (1, "int32"), "error": (2, "Error")},
    "Instance": {"id": (1, "string"), "status": (2, "Status")},
    "Instances": {"instances": (1, "[Instance]")},
    # Cluster Autoscaler 1.35 moved the node, and the three times, to new fields.
    "Template": {"old_node": (1, "bytes"), "node": (2, "bytes")},
    "OldDuration": {"nanos": (1, "int64")},
    "Duration": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "Options": {
        "scale_down_utilization_threshold": (1, "double"),
        "scale_down_gpu_utilization_threshold": (2, "double"),
        "old_scale_down_unneeded_time": (3, "OldDuration"),
        "old_scale_down_unready_time": (4, "OldDuration"),
        "old_max_node_provision_time": (5, "OldDuration"),
        "zero_or_max": (6, "bool"),
        "ignore_daemonsets_utilization": (7, "bool"),
        "scale_down_unneeded_time": (8, "Duration"),
        "scale_down_unready_time": (9, "Duration"),
        "max_node_provision_time": (10, "Duration"),
    },
    "OptionsQuestion": {"id": (1, "string"), "defaults": (2, "Options")},
    "OptionsAnswer": {"options": (1, "Options")},
    # Kubernetes' own.
    "Metadata": {"labels": (11, "{string}"), "annotations": (12, "{string}")},
    "Taint": {"key": (1, "string"), "value": (2, "string"), "effect": (3, "string")},
    "NodeSpec": {"taints": (5, "[Taint]")},
    "NodeStatus": {"capacity": (1, "{Text}"), "allocatable": (2, "{Text}")},
    "Node": {"metadata": (1, "Metadata"), "spec": (2, "NodeSpec"), "status": (3, "NodeStatus")},
}
# By method, what it takes and what it returns.
METHODS = {
    "Refresh": ("Empty", "Empty"),
    "GPULabel": ("Empty", "Text"),
    "NodeGroups": ("Empty", "Groups"),
    "NodeGroupForNode": ("NodeQuestion", "GroupAnswer"),
    "NodeGroupTargetSize": ("Text", "Size"),
    "NodeGroupNodes": ("Text", "Instances"),
    "NodeGroupTemplateNodeInfo": ("Text", "Template"),
    "NodeGroupGetOptions": ("OptionsQuestion", "OptionsAnswer"),
    "NodeGroupIncreaseSize": ("Change", "Empty"),
    "NodeGroupDecreaseTargetSize": ("Change", "Empty"),
    "NodeGroupDeleteNodes": ("Deletion", "Empty"),
}


def message_classes(messages: dict[str, dict[str, tuple[int, str]]]) -> dict[str, Any]:
    """In a pool of their own, so that they clash with no generated code."""
    file = descriptor_pb2.FileDescriptorProto(name="messages", syntax="proto3")
    for name, fields in messages.items():
        _add_fields(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}


def _add_fields(message: Any, fields: dict[str, tuple[int, str]]) -> None:
    field = descriptor_pb2.FieldDescriptorProto
    for name, (number, written) in fields.items():
        kind = written.strip("[]{}")
        label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
        if written.startswith("{"):
            entry = message.nested_type.add(name=f"{name.capitalize()}Entry", options={"map_entry": True})
            _add_fields(entry, {"key": (1, "string"), "value": (2, kind)})
            kind = entry.name
        typed = {"type": field.Type.Value(f"TYPE_{kind.upper()}")} if kind.islower() else {"type_name": kind}
        message.field.add(name=name, number=number, label=label, **typed)


MESSAGES = message_classes(_MESSAGES)
