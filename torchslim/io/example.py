"""`tf.train.Example` messages, through the `tfrecord` package."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pool, symbol_database
from google.protobuf.internal import builder

from torchslim.io.records import BadRecord

Features = Mapping[str, Any]  # Each value is a Feature message.


_IMPORTING = threading.Lock()  # Or a second thread could take the stand-in for the default.


@functools.cache
def _tfrecord() -> Any:
    # tfrecord registers messages under TensorFlow's names. In protobuf's default pool, whichever
    # of the two is imported second would fail.
    with _IMPORTING:
        private_pool, default = descriptor_pool.DescriptorPool(), descriptor_pool.Default
        thread = threading.current_thread()
        descriptor_pool.Default = lambda: (
            private_pool if threading.current_thread() is thread else default()
        )
        # Protobuf's pure-Python implementation registers them a second time, through this.
        symbols = vars(builder)["_sym_db"]
        vars(builder)["_sym_db"] = symbol_database.SymbolDatabase(private_pool)
        try:
            import tfrecord
        finally:
            vars(builder)["_sym_db"] = symbols
            descriptor_pool.Default = default
    return tfrecord


def parse_example(payload: bytes) -> Features:
    return _tfrecord().example_pb2.Example.FromString(payload).features.feature


def kind_of(features: Features, key: str) -> str | None:
    """`bytes_list`, `float_list` or `int64_list`; None if the key is absent or unset."""
    return features[key].WhichOneof("kind") if key in features else None


def values_of(features: Features, key: str) -> Sequence[Any]:
    kind = kind_of(features, key)
    return getattr(features[key], kind).value if kind else ()


def texts_of(features: Features, key: str) -> list[str]:
    """A feature's values as text. The list is empty if it holds numbers."""
    values = values_of(features, key) if kind_of(features, key) == "bytes_list" else ()
    return [value.decode(errors="replace") for value in values]


def numbers_of(features: Features, key: str) -> Sequence[Any]:
    if kind_of(features, key) == "bytes_list":
        raise BadRecord(f"{key} holds text, where numbers belong")
    return values_of(features, key)


def serialize_example(features: Mapping[str, tuple[Any, str]]) -> bytes:
    """Encodes features, each of which is its values and their kind: `byte`, `float` or `int`."""
    package = _tfrecord()
    unordered = package.TFRecordWriter.serialize_tf_example(features)
    return package.example_pb2.Example.FromString(unordered).SerializeToString(deterministic=True)
