"""Each request's bias and token counts, kept on the device so that a pass sends only its new tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from cloud_verifier.backends import Rows

_IN_PROMPT = 0.5  # So a count above 0 means seen, and its whole part means written.
_STALE = 128  # A request that has sat out this many passes is taken to have ended.
_MAX_SLOTS = 512  # Beyond this, requests take each other's slots, unless one pass needs more.


@dataclass
class _Tenant:
    slot: int
    text: Sequence[int]  # Held so that no other list can take its id.
    counted: int
    last_pass: int = 0


class Penalties:
    """Slot 0 is all zeros, for rows that have no bias and no penalty. The others grow with the requests."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self.tables: Tensor = torch.zeros(2, 2, vocabulary, device=device)  # Biases, and counts.
        self._passes = 0
        self._tenants: dict[int, _Tenant] = {}  # By the id of a request's text, the longest unused first.

    def update(self, batch: Sequence[Rows]) -> list[int]:
        """Count each request's text up to its root, and return its slot."""
        self._passes += 1
        slots = []
        cleared = []
        cells: list[tuple[int, int, Sequence[int], Sequence[float]]] = []  # Table, slot, ids, and what to add to each.
        # They are out of the dict until the device has their counts, so a failure here leaves no half-counted slot.
        tenants = {id(rows.text): tenant for rows in batch if (tenant := self._tenants.pop(id(rows.text), None))}
        for rows in batch:
            if not (rows.parents and (rows.sampling.uses_history or rows.sampling.logit_bias)):
                slots.append(0)
                continue
            if (tenant := tenants.get(id(rows.text))) is None:
                tenant = tenants[id(rows.text)] = _Tenant(self._vacate(tenants), rows.text, rows.prompt_length)
                cleared.append(tenant.slot)
                prompt = list(set(rows.text[: rows.prompt_length]))
                cells.append((1, tenant.slot, prompt, [_IN_PROMPT] * len(prompt)))
                biases = dict(rows.sampling.logit_bias)
                cells.append((0, tenant.slot, list(biases), list(biases.values())))
            written = rows.text[tenant.counted : rows.root + 1]
            tenant.counted += len(written)
            cells.append((1, tenant.slot, written, [1] * len(written)))
            tenant.last_pass = self._passes
            slots.append(tenant.slot)
        self._apply(cleared, cells)
        self._tenants |= tenants
        return slots

    def _vacate(self, in_use: dict[int, _Tenant]) -> int:
        taken = {tenant.slot for tenant in (*self._tenants.values(), *in_use.values())}
        slots = self.tables.shape[1]
        if len(taken) == slots - 1:
            oldest = next(iter(self._tenants.values()), None)
            if oldest and (slots >= _MAX_SLOTS or self._passes - oldest.last_pass > _STALE):
                return self._tenants.pop(id(oldest.text)).slot
            self.tables = torch.nn.functional.pad(self.tables, (0, 0, 0, slots))
        return next(slot for slot in count(1) if slot not in taken)

    def _apply(self, cleared: list[int], cells: list[tuple[int, int, Sequence[int], Sequence[float]]]) -> None:
        _, slots, vocabulary = self.tables.shape
        if cleared:
            self.tables.index_fill_(1, self._send(np.array(cleared, np.int64)), 0)
        places = [(table * slots + slot) * vocabulary + token for table, slot, ids, _ in cells for token in ids]
        amounts = np.array([amount for cell in cells for amount in cell[3]], np.float32)
        self.tables.view(-1).index_add_(0, self._send(np.array(places, np.int64)), self._send(amounts))

    def _send(self, array: np.ndarray) -> Tensor:
        """A copy from memory that is not pinned may wait for the pass, which has just been launched."""
        host = torch.from_numpy(array)
        return (host.pin_memory() if self.tables.is_cuda else host).to(self.tables.device, non_blocking=True)
