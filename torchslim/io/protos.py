"""The fields of TensorFlow's protobuf messages that torchslim reads and writes.

They live in a private pool, so they never clash with TensorFlow's own in the same process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type"; a star marks a repeated one.
_MESSAGES = {
    "Dim": "size 1 int64",
    "Shape": "dim 2 Dim*",
    "Extent": "start 1 int64, length 2 int64",
    "Slice": "extent 1 Extent*",
    "Version": "producer 1 int32",
    # Packed floats are plain little-endian bytes. Declaring them so skips a slow conversion.
    "Tensor": "dtype 1 int32, tensor_shape 2 Shape, tensor_content 4 bytes,"
    "float_val 5 bytes*, double_val 6 bytes*, int_val 7 int32*, string_val 8 bytes*,"
    "scomplex_val 9 bytes*, int64_val 10 int64*, bool_val 11 bool*, dcomplex_val 12 bytes*,"
    "half_val 13 int32*, uint32_val 16 uint32*, uint64_val 17 uint64*, float8_val 18 bytes",
    "SavedSliceMeta": "name 1 bytes, shape 2 Shape, type 3 int32, slice 4 Slice*",
    "SavedMeta": "tensor 1 SavedSliceMeta*",
    "SavedSlice": "data 3 Tensor",
    "SavedTensorSlices": "meta 1 SavedMeta, data 2 SavedSlice",
    "BundleHeader": "num_shards 1 int32, endianness 2 int32, version 3 Version,"
    "torchslim_metadata 2016 bytes",  # Our own field. TensorFlow passes over unknown ones.
    "BundleEntry": "dtype 1 int32, shape 2 Shape, shard_id 3 int32, offset 4 int64,"
    "size 5 int64, crc32c 6 fixed32, slices 7 Slice*",
    "AttrValue": "s 2 bytes, shape 7 Shape, tensor 8 Tensor",
    "Attr": "key 1 bytes, value 2 AttrValue",
    "Node": "name 1 bytes, op 2 bytes, attr 5 Attr*",
    "Graph": "node 1 Node*",
    "LabelMapItem": "name 1 string, id 2 int32, display_name 3 string",
    "LabelMap": "item 1 LabelMapItem*",
    "CheckpointState": "model_checkpoint_path 1 string, all_model_checkpoint_paths 2 string*",
    "Image": "height 1 int32, width 2 int32, colorspace 3 int32, encoded_image_string 4 bytes",
    "Histogram": "min 1 double, max 2 double, num 3 double, sum 4 double, sum_squares 5 double,"
    "bucket_limit 6 double*, bucket 7 double*",
    "Value": "tag 1 string, simple_value 2 float, image 4 Image, histo 5 Histogram",
    "Summary": "value 1 Value*",
    "SessionLog": "status 1 int32",
    "Event": "wall_time 1 double, step 2 int64, file_version 3 string, summary 5 Summary,"
    "session_log 7 SessionLog",
}


def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="torchslim.proto", package="torchslim")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".torchslim.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"torchslim.{name}"))


BundleEntry = _message("BundleEntry")
BundleHeader = _message("BundleHeader")
CheckpointState = _message("CheckpointState")
Event = _message("Event")
Graph = _message("Graph")
LabelMap = _message("LabelMap")
Tensor = _message("Tensor")
SavedTensorSlices = _message("SavedTensorSlices")
