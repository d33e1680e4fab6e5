"""The fields of TensorFlow's protobuf messages that torchslim reads and writes.

They live in a private pool, so they never clash with TensorFlow's own in the same process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type"; a star marks a repeated one.
_MESSAGES = {
    "Dim": "size 1 int64",
    "Shape": "dim 2 Dim*, unknown_rank 3 bool",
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
    "AttrList": "s 2 bytes*, i 3 int64*, f 4 float*, b 5 bool*, type 6 int32*, shape 7 Shape*",
    "Named": "name 1 bytes",
    "AttrValue": "list 1 AttrList, s 2 bytes, i 3 int64, f 4 float, b 5 bool, type 6 int32,"
    "shape 7 Shape, tensor 8 Tensor, func 10 Named",
    "Attr": "key 1 bytes, value 2 AttrValue",
    "Node": "name 1 bytes, op 2 bytes, input 3 bytes*, attr 5 Attr*",
    "OpDef": "name 1 bytes, input_arg 2 Named*, output_arg 3 Named*",
    "Pair": "key 1 bytes, value 2 bytes",
    "Function": "signature 1 OpDef, node_def 3 Node*, ret 4 Pair*",
    "Library": "function 1 Function*",
    "Graph": "node 1 Node*, library 2 Library, versions 4 Version",
    "Port": "key 1 bytes, value 2 Named",
    "SignatureDef": "inputs 1 Port*, outputs 2 Port*",
    "Signature": "key 1 bytes, value 2 SignatureDef",
    "Values": "value 1 bytes*",
    "CollectionDef": "bytes_list 2 Values",
    "Collection": "key 1 bytes, value 2 CollectionDef",
    "MetaInfo": "tags 4 bytes*",
    "MetaGraph": "meta_info_def 1 MetaInfo, graph_def 2 Graph, collection_def 4 Collection*,"
    "signature_def 5 Signature*",
    "SavedModel": "meta_graphs 2 MetaGraph*",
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


AttrValue = _message("AttrValue")
MetaGraph = _message("MetaGraph")
Named = _message("Named")
SavedModel = _message("SavedModel")
BundleEntry = _message("BundleEntry")
BundleHeader = _message("BundleHeader")
CheckpointState = _message("CheckpointState")
Event = _message("Event")
Graph = _message("Graph")
LabelMap = _message("LabelMap")
Tensor = _message("Tensor")
SavedTensorSlices = _message("SavedTensorSlices")
