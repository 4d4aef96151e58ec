"""TensorBoard's event files.

They are written here, as the few fields that they need are far less to carry than TensorBoard, gRPC and protobuf in
every job's environment. The numbers are those of the fields in TensorBoard's event.proto and summary.proto.
"""

import math
import struct
import time
from collections.abc import Mapping
from typing import Any

from launcher.runs.folder import RunFolder

_LARGEST_FLOAT32 = 3.4e38
_NOT_FIGURES = ("step", "attempt", "time")


def write_event(run: RunFolder, event: str, details: Mapping[str, Any]) -> None:
    """The figures of `step` and `eval` events become scalars, such as train/loss and valid/loss."""
    step = details.get("step")
    if event not in ("step", "eval") or not isinstance(step, int) or step < 0:
        return
    group = details.get("split", "valid") if event == "eval" else "train"
    values = b"".join(
        _field(1, _field(1, f"{group}/{name}".encode()) + b"\x15" + struct.pack("<f", value))
        for name, value in details.items()
        if name not in _NOT_FIGURES and isinstance(value, int | float) and math.fabs(value) < _LARGEST_FLOAT32
    )
    # A file for each attempt, so that a record cut short by a crash hides nothing. They are read by name.
    path = run.path / "tensorboard" / f"events.out.tfevents.{details.get('attempt', 0):06}"
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        if not file.tell():
            file.write(_record(0, _field(3, b"brain.Event:2")))
        file.write(_record(step, _field(5, values)))


def _record(step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
