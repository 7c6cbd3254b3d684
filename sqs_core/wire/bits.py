"""Reads and writes fields of any width, most significant bit first."""

import struct
from collections.abc import Sequence

import numpy as np

from sqs_core.wire.errors import malformed

_FEW = 40  # Values. Writing more one by one would take time that grows with the square of their number.


def width(choices: int) -> int:
    """The bits that a value below `choices` takes."""
    return (choices - 1).bit_length()


class BitWriter:
    def __init__(self) -> None:
        self._value = 0
        self.length = 0  # Bits.

    def write(self, value: int, bits: int) -> None:
        if value >> bits:
            raise ValueError(f"{value} does not fit {bits} bits")
        self._value = self._value << bits | value
        self.length += bits

    def write_gamma(self, value: int) -> None:
        """Elias gamma: one zero for each bit of `value` after its first, then `value`."""
        self.write(value, 2 * value.bit_length() - 1)

    def write_float(self, value: float) -> None:
        self.write_bytes(struct.pack(">d", value))

    def write_float32(self, value: float) -> None:
        self.write_bytes(struct.pack(">f", value))

    def write_bytes(self, data: bytes) -> None:
        self.write(int.from_bytes(data, "big"), 8 * len(data))

    def write_many(self, values: Sequence[int], bits: int) -> None:
        if len(values) <= _FEW:
            for value in values:
                self.write(value, bits)
            return
        if any(value >> bits for value in values):
            raise ValueError(f"a value does not fit {bits} bits")
        self.write(int("".join(f"{value:0{bits}b}" for value in values) or "0", 2), bits * len(values))

    def finish(self) -> bytes:
        """Pad with zeros to a whole byte."""
        padding = -self.length % 8
        return (self._value << padding).to_bytes((self.length + padding) // 8, "big")


class BitReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._end = 8 * len(data)

    @property
    def remaining(self) -> int:
        return self._end - self._at

    def read(self, bits: int) -> int:
        start = self._at
        if (end := start + bits) > self._end:
            raise malformed("it ends too soon")
        self._at = end
        return int.from_bytes(self._data[start >> 3 : end + 7 >> 3], "big") >> -end % 8 & (1 << bits) - 1

    def read_within(self, bits: int, low: int, high: int, name: str) -> int:
        if not low <= (value := self.read(bits)) <= high:
            raise malformed(f"{name} is out of range")
        return value

    def read_below(self, choices: int, name: str) -> int:
        return self.read_within(width(choices), 0, choices - 1, name)

    def read_gamma(self, high: int, name: str) -> int:
        start = self._at
        ahead = min(high.bit_length(), self._end - start)
        zeros = ahead - self.read(ahead).bit_length()
        self._at = start
        if (value := self.read(2 * zeros + 1)) > high or zeros == ahead:
            raise malformed(f"{name} is out of range")
        return value

    def read_float(self) -> float:
        return float(struct.unpack(">d", self.read_bytes(8))[0])

    def read_float32(self) -> float:
        return float(struct.unpack(">f", self.read_bytes(4))[0])

    def read_bytes(self, count: int) -> bytes:
        return self.read(8 * count).to_bytes(count, "big")

    def read_many(self, count: int, choices: int, name: str) -> tuple[int, ...]:
        bits = width(choices)
        packed = self.read(count * bits).to_bytes((count * bits + 7) // 8, "big")
        digits = np.unpackbits(np.frombuffer(packed, np.uint8))[-count * bits % 8 :].reshape(count, bits)
        values = np.zeros(count, np.int32)
        for column in digits.T:
            values = values << 1 | column
        if (values >= choices).any():
            raise malformed(f"{name} is out of range")
        return tuple(values.tolist())

    def finish(self) -> None:
        if self.remaining >= 8 or self.read(self.remaining):
            raise malformed("it has bits after its last field")
