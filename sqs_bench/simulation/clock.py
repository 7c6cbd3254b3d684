"""A virtual clock."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        """Events of one moment happen in the order that they were set."""
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def run(self, until: Callable[[], object]) -> None:
        while not until():
            self.now, _, event = heapq.heappop(self._events)
            event()
