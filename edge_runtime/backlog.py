"""The pieces that a request has made and its reader has yet to take. A reader that falls behind pauses the request."""

import asyncio

from edge_runtime.results import Piece

PAUSE_AT = 256  # Pieces.
_RESUME_AT = 64  # The reader has these to go on with while the request starts again.


class Backlog:
    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._pieces = asyncio.Queue[Piece | None]()

    def put(self, piece: Piece | None) -> None:
        """None ends the stream. It never refuses a piece: the maker checks `has_room` between passes."""
        self._pieces.put_nowait(piece)
        if self._pieces.qsize() >= PAUSE_AT:
            self.has_room.clear()

    async def get(self) -> Piece | None:
        if self._pieces.qsize() <= _RESUME_AT:
            self.has_room.set()
        return await self._pieces.get()
