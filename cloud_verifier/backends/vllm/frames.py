"""Frames on the pipes between the verifier and the engine's process. A reply has the tag of its pass."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

_HEADER = struct.Struct("=QII")  # Tag, rank, and the length of the body.


class Frame(NamedTuple):
    tag: int
    rank: int
    body: bytes


def write_frame(pipe: IO[bytes], frame: Frame) -> None:
    pipe.write(_HEADER.pack(frame.tag, frame.rank, len(frame.body)) + frame.body)
    pipe.flush()


def read_frames(pipe: IO[bytes]) -> Iterator[Frame]:
    """Until the pipe ends. A frame that is cut short is dropped."""
    while len(header := pipe.read(_HEADER.size)) == _HEADER.size:
        tag, rank, size = _HEADER.unpack(header)
        if len(body := pipe.read(size)) == size:
            yield Frame(tag, rank, body)
