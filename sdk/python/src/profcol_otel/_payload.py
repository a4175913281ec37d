"""The process context in protobuf, which is too small to be worth a dependency."""

import struct
from collections.abc import Mapping, Sequence


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, contents: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(contents)) + contents


def _text(number: int, text: object) -> bytes:
    return _field(number, str(text).encode(errors="replace"))


def _value(value: object) -> bytes:
    if isinstance(value, bool):
        return b"\x10" + _varint(value)
    if isinstance(value, int):
        return b"\x18" + _varint(value)
    if isinstance(value, float):
        return b"\x21" + struct.pack("<d", value)
    if isinstance(value, bytes):
        return _field(7, value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return _field(5, b"".join(_field(1, _value(item)) for item in value))
    return _text(1, value)


def _entry(number: int, key: str, value: object) -> bytes:
    return _field(number, _text(1, key) + _field(2, _value(value)))


def encode(attributes: Mapping[str, object]) -> bytes:
    resource = b"".join(_entry(1, key, value) for key, value in attributes.items())
    return _field(1, resource) + _entry(2, "threadlocal.schema_version", "tlsdesc_v1_dev")
