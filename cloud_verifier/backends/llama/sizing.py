"""The shape of the shared context that a budget of memory can hold."""

from bisect import bisect_right
from dataclasses import replace

from cloud_verifier.backends.llama.library import CELL_BLOCK, Context, ContextSettings, LlamaModel
from cloud_verifier.backends.llama.sequence import KvSequence
from sqs_core.errors import InputError
from sqs_core.model.memory import free_memory
from sqs_core.wire.messages import MAX_ROUND

SPARE_SEQUENCES = MAX_ROUND - 1  # For the leaves of a tree, all but the first.

_SNAPSHOTS = (7, 3)  # The most hints in a recurrent model's pass. Each takes the memory of a state, for every slot.
_TREE_SHARE = 0.25  # Each sequence adds a window to the ring of sliding layers. Trees may add this much memory.
_MIN_DEFAULT_BYTES = 2**26
_TARGET_SHARE, _DRAFT_SHARE = 0.5, 0.2  # The most of the free memory that each takes by default.


class CacheSizes:
    """Bytes, as llama.cpp saves them. That holds for any architecture and type of cache."""

    def __init__(self, model: LlamaModel, settings: ContextSettings, as_draft: bool) -> None:
        self._model = model
        self._share = _DRAFT_SHARE if as_draft else _TARGET_SHARE
        self._settings = settings
        context = Context(model, replace(settings, max_rows=CELL_BLOCK // 8, snapshots=1))
        sequence = KvSequence(context, 0)
        sizes = []
        for _ in range(2):
            sequence.append([0], scored=True)
            sizes.append([len(context.save(0, partial=partial)) for partial in (False, True)])
        (whole, partial), (longer_whole, longer_partial) = sizes
        self.token = max(0, longer_whole - whole)
        self._sliding_token = max(0, longer_partial - partial)  # Its share of `token`.
        self.state = partial if model.has_state else 0
        # With a window too, the cells that a snapshot needs may be gone, and llama.cpp would not say. A draft
        # goes back past the first row of a pass, which has none.
        self._has_snapshots = context.snapshots > 0 and not (model.window or as_draft)

    def of(self, settings: ContextSettings) -> int:
        ring = min(settings.cells, self._model.window * settings.sequences + settings.max_rows)
        states = settings.sequences * (1 + settings.snapshots) * self.state
        return settings.cells * (self.token - self._sliding_token) + ring * self._sliding_token + states

    def fit(self, cap: int, context: int, slot_choices: tuple[int, ...]) -> tuple[ContextSettings, int]:
        """Return the settings, and the first of `slot_choices` that fits. With no `cap`, it holds one `context`."""
        budget = cap or int(self._share * self._free_bytes())
        shapes = [(slots, count) for slots in slot_choices for count in _SNAPSHOTS if self._has_snapshots]
        shapes += [(slots, 0) for slots in slot_choices]
        slots, snapshots = next((s for s in shapes if s[0] * (1 + s[1]) * self.state <= budget // 2), shapes[-1])
        cells = slots * context
        if self.token and not cap:
            cells = min(cells, max(context, _MIN_DEFAULT_BYTES // self.token))

        chains = replace(self._settings, sequences=slots, snapshots=snapshots)
        sizes = range(chains.max_rows, max(cells, chains.max_rows) + CELL_BLOCK, CELL_BLOCK)
        if not (count := bisect_right(sizes, budget, key=lambda size: self.of(replace(chains, cells=size)))):
            needed = self.of(replace(chains, cells=sizes[0])) / 2**20
            raise InputError(f"the KV cache needs at least {needed:.3g} MiB: raise --cache-mb, or free some memory")
        chains = replace(chains, cells=sizes[count - 1])
        trees = replace(chains, sequences=slots + SPARE_SEQUENCES)
        affordable = self.of(trees) <= min(budget, (1 + _TREE_SHARE) * self.of(chains))
        return trees if affordable and not self._model.has_state else chains, slots

    def _free_bytes(self) -> int:
        if self._model.gpus:
            return sum(gpu.free_bytes() for gpu in self._model.gpus)
        free = free_memory()  # It counts mapped weights as free. They may also be larger than memory.
        return max(free - self._model.size, free // 4)
