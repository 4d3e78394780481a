"""Adding to an object's metadata, against the protobuf library."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gpuledger.connect.protobuf import with_metadata

MAGIC = b"k8s\0"
# Kubernetes' messages, as far as they matter here: each field's number, and its message if it is one.
MESSAGES = {
    "Envelope": {"type": (1, None), "raw": (2, None), "encoding": (3, None), "media_type": (4, None)},
    "Note": {"key": (1, None), "value": (2, None)},
    "Metadata": {"name": (1, None), "version": (6, None), "annotations": (12, "Note"), "finalizers": (14, None)},
    "Object": {"metadata": (1, "Metadata"), "spec": (2, None), "status": (3, None)},
}


def message_classes():
    file, Field = descriptor_pb2.FileDescriptorProto(name="fuzz.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, of) in fields.items():
            label = Field.LABEL_REPEATED if field in ("annotations", "finalizers") else Field.LABEL_OPTIONAL
            kind = Field.TYPE_MESSAGE if of else Field.TYPE_BYTES
            message.field.add(name=field, number=number, label=label, type=kind, type_name=of)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


Envelope, Object = map(message_classes().get, ("Envelope", "Object"))
_CLAIM = Object(metadata={"name": b"c", "version": b"1", "finalizers": [b"f"]}, spec=b'{ "a": 1 }' * 13, status=b"")
SEEDS = [MAGIC + Envelope(type=b"\n\x02v1", raw=_CLAIM.SerializeToString(), encoding=b"").SerializeToString(), MAGIC]
WORDS = [MAGIC, b"\x12\x00", b"\x0a\x00", b"\x28\x01", b"\x80\x00", b"\xff\xff\xff\xff\x0f"]


def parsed(data):
    try:
        envelope = Envelope.FromString(data[len(MAGIC) :])
    except DecodeError:
        return None, None
    try:
        return envelope, Object.FromString(envelope.raw)
    except DecodeError:
        return envelope, None


def check(data):
    envelope, expected = parsed(data)
    note = "é" * len(data)
    try:
        changed = with_metadata(data, "7", {"key": note}, ["finalizer"])
    except ValueError:
        # It may refuse what the server does not write, but not what the library would.
        if data.startswith(MAGIC) and envelope is not None and envelope.HasField("raw"):
            envelope.DiscardUnknownFields()
            with_metadata(MAGIC + envelope.SerializeToString(), "7", {}, [])
        return
    assert data.startswith(MAGIC) and envelope is not None, "a damaged message was passed on as a whole one"
    if expected is not None:
        expected.metadata.version = b"7"
        expected.metadata.annotations.add(key=b"key", value=note.encode())
        expected.metadata.finalizers.append(b"finalizer")
        around, found = parsed(changed)
        assert found == expected
        around.raw = envelope.raw
        assert around == envelope
