"""The few TensorFlow messages that checkpoints hold, declared without TensorFlow."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tffs.checkpoints.arrays.dtypes import BY_TENSORFLOW, DType, Shape
from tffs.checkpoints.formats.index import Malformed, count_elements

# Each field is "number type name", and "*" marks a repeated type. Names are bytes, as they need
# not be UTF-8, and so are packed floats, which numpy can then view in place.
_SCHEMA = {
    "Version": "1 int32 producer, 2 int32 min_consumer, 3 *int32 bad_consumers",
    "Dim": "1 int64 size",
    "Shape": "2 *Dim dim, 3 bool unknown_rank",
    "Extent": "1 int64 start, 2 int64 length",
    "Slice": "1 *Extent extent",
    "BundleHeader": "1 int32 num_shards, 2 int32 endianness, 3 Version version",
    "BundleEntry": "1 int32 dtype, 2 Shape shape, 3 int32 shard_id, 4 int64 offset, 5 int64 size, "
    "6 fixed32 crc32c, 7 *Slice slices",
    "Values": "5 bytes floats, 6 bytes doubles, 7 *int32 ints, 8 *bytes strings, "
    "9 bytes complex64s, 10 *int64 int64s, 11 *bool bools, 12 bytes complex128s, 13 *int32 halves",
    "SavedTensor": "1 bytes name, 2 Shape shape, 3 int32 dtype, 4 *Slice slices",
    "SavedMeta": "1 *SavedTensor tensors, 2 Version version",
    "SavedData": "1 bytes name, 2 Slice slice, 3 Values values",
    "Saved": "1 SavedMeta meta, 2 SavedData data",
    "State": "1 bytes model_checkpoint_path, 2 *bytes all_model_checkpoint_paths",
}
_FORMAT_VERSION = 1
_REFERENCE_TYPES = 100


def _declare() -> descriptor_pool.DescriptorPool:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tffs.proto", package="tffs")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, kind, name in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".tffs.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # Our own, so TensorFlow can be imported beside us.
    pool.Add(file)
    return pool


_pool = _declare()
_CLASSES = {
    name: message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"tffs.{name}"))
    for name in _SCHEMA
}


def new(kind: str, **fields: Any) -> Any:
    return _CLASSES[kind](**fields)


def parse(kind: str, data: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise Malformed("a record in its index is damaged") from None


def check_version(version: Any) -> None:
    if version.min_consumer > _FORMAT_VERSION or _FORMAT_VERSION in version.bad_consumers:
        raise Malformed(f"it needs a reader of format version {version.min_consumer} or later")


def name_of(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def shape_of(message: Any) -> Shape:
    shape = tuple(dim.size for dim in message.dim)
    if message.unknown_rank:
        raise Malformed("its shape is unknown")
    count_elements(shape)
    return shape


def dtype_of(number: int) -> DType:
    dtype = BY_TENSORFLOW.get(number % _REFERENCE_TYPES if 0 < number < 200 else 0)
    if dtype is None:
        raise Malformed(f"its dtype number {number} is unknown")
    return dtype


def box_of(message: Any, shape: Shape) -> tuple[Shape, Shape]:
    """The origin and shape of a slice."""
    if len(message.extent) != len(shape):
        raise Malformed("a slice has another number of axes than the tensor")
    lengths = tuple(
        extent.length if extent.HasField("length") and extent.length != -1 else size
        for extent, size in zip(message.extent, shape, strict=True)
    )
    count_elements(lengths)
    return tuple(extent.start for extent in message.extent), lengths


def slice_key(name: bytes, message: Any) -> bytes:
    """The table key of a slice, in TensorFlow's order-preserving code."""
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    rank = len(message.extent)
    key = b"\x00" + escaped + b"\x00\x01" + (bytes([1, rank]) if rank else b"\x00")
    for extent in message.extent:
        key += _signed(extent.start) + _signed(extent.length if extent.HasField("length") else -1)
    return key


def _signed(value: int) -> bytes:
    size = (~value if value < 0 else value).bit_length() // 7 + 1
    top_bits = ((1 << size) - 1) << (7 * size)
    return (value % (1 << 8 * size) ^ top_bits).to_bytes(size, "big")
