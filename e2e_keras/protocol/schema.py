"""The fields of TF Serving's messages that the client uses.

The official stubs import all of TensorFlow. These classes put the same bytes on the wire, and a
test compares every field with the official one.
"""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto
Schema = dict[str, dict[str, tuple[int, str]]]

# Message: {field: (number, type)}. A type may follow "repeated", or "map" for string keys.
SCHEMA: Schema = {
    "Any": {"value": (2, "bytes")},
    "Int64Value": {"value": (1, "int64")},
    "Dim": {"size": (1, "int64")},
    "TensorShapeProto": {"dim": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
    "TensorProto": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "TensorShapeProto"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "double_val": (6, "repeated double"),
        "int_val": (7, "repeated int32"),
    },
    "PackedFloats": {"float_val": (5, "bytes")},  # a TensorProto's float_val, unparsed
    "TensorInfo": {"tensor_shape": (3, "TensorShapeProto")},
    "SignatureDef": {"inputs": (1, "map TensorInfo"), "outputs": (2, "map TensorInfo")},
    "SignatureDefMap": {"signature_def": (1, "map SignatureDef")},
    "ModelSpec": {
        "name": (1, "string"),
        "version": (2, "Int64Value"),
        "signature_name": (3, "string"),
        "version_label": (4, "string"),
    },
    "PredictRequest": {
        "model_spec": (1, "ModelSpec"),
        "inputs": (2, "map TensorProto"),
        "output_filter": (3, "repeated string"),
    },
    "PredictResponse": {"outputs": (1, "map TensorProto")},
    "GetModelMetadataRequest": {
        "model_spec": (1, "ModelSpec"),
        "metadata_field": (2, "repeated string"),
    },
    "GetModelMetadataResponse": {"model_spec": (1, "ModelSpec"), "metadata": (2, "map Any")},
}


def _add_field(
    message: descriptor_pb2.DescriptorProto, name: str, number: int, type_name: str
) -> None:
    container, _, type_name = type_name.rpartition(" ")
    if container == "map":
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, type_name)
        type_name = entry.name
    label = Field.LABEL_REPEATED if container else Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if type_name.islower():
        field.type = Field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type, field.type_name = Field.TYPE_MESSAGE, type_name


def build_message_classes(schema: Schema) -> SimpleNamespace:
    """A class for each message, in a pool of their own so that they cannot clash with others."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, type_name) in fields.items():
            _add_field(message, name, number, type_name)
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


wire = build_message_classes(SCHEMA)
