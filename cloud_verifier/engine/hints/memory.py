"""What sources of hints keep from one request to the next. It lives in this process alone."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from cloud_verifier.engine.caches import Scope

_SCOPE_BYTES = 2048  # What a scope takes with nothing in it.
_PRIVATE_BYTES = 2**21  # For a request that has no memory but its own.
_SCOPE_SHARE = 4  # One table of one scope may take a quarter of all the memory.


class Table(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Table)


class ScopeMemory:
    """One scope's tables. No table is shared, so a scope can learn nothing of another, and is forgotten whole."""

    def __init__(self, scope: Scope, max_table_bytes: int) -> None:
        self.scope = scope
        self.tables: dict[Callable[[int], Any], Any] = {}
        self.charged = 0  # Bytes.
        self.max_table_bytes = max_table_bytes

    def table(self, kind: Callable[[int], T]) -> T:
        """It is made on first use, with its limit in bytes. Ask anew each time, since it may be evicted."""
        table: T | None = self.tables.get(kind)
        if table is None:
            table = self.tables[kind] = kind(self.max_table_bytes)
        return table


class HintMemory:
    """Past `size` bytes, the key that holds the most gives way, so no key can be pushed below an equal share."""

    def __init__(self, size: int = 0) -> None:
        self._size = size
        self._scopes = defaultdict[int, OrderedDict[int, ScopeMemory]](OrderedDict)  # By key, the longest unused first.
        self._used = Counter[int]()  # Bytes, by key.
        self._total = 0

    def of(self, scope: Scope) -> ScopeMemory:
        if not self._size:
            return ScopeMemory(scope, _PRIVATE_BYTES)
        scopes = self._scopes[scope.key]
        if scope.within_key not in scopes:
            scopes[scope.within_key] = ScopeMemory(scope, self._size // _SCOPE_SHARE)
        self.charge(memory := scopes[scope.within_key])
        return memory

    def charge(self, memory: ScopeMemory) -> None:
        """Count what a scope has learnt, and make room for it."""
        key, within_key = memory.scope
        if self._scopes[key].get(within_key) is not memory:  # It is a request's own, or was forgotten in mid-answer.
            return
        self._scopes[key].move_to_end(within_key)
        self._recount(memory, _SCOPE_BYTES + sum([table.nbytes for table in memory.tables.values()]))
        while self._total > self._size:
            ((largest, _),) = self._used.most_common(1)
            self.forget(next(iter(self._scopes[largest].values())).scope)

    def forget(self, scope: Scope) -> None:
        """Requests under way go on with a small memory that no later request can reach."""
        if memory := self._scopes[scope.key].pop(scope.within_key, None):
            self._recount(memory, 0)
            memory.tables.clear()
            memory.max_table_bytes = _PRIVATE_BYTES

    def _recount(self, memory: ScopeMemory, nbytes: int) -> None:
        self._used[memory.scope.key] += nbytes - memory.charged
        self._total += nbytes - memory.charged
        memory.charged = nbytes
