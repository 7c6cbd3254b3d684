"""Attention over the pool for a whole pass: one kernel call a layer, and no shape that depends on a tensor's values.

The kernels are those behind `scaled_dot_product_attention`, which need no compiler and exist for the CPU too. They
cannot read pages in place, so each layer first copies those that it needs. FlexAttention could, but only as code that
Triton generates on a GPU, which no test on a CPU would run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cloud_verifier.backends.staging import StagedTensors
from cloud_verifier.backends.torch.layout import Shape
from cloud_verifier.backends.torch.pool import BLANK, PAGE, SCRATCH, WindowKind

_MASKED = -1e7  # Added to a masked score. A row may see nothing in a span, and a kernel must not overflow on that.


class _Items(NamedTuple):
    """What the layers of one kind share in a pass."""

    writes: Tensor  # [groups, rows]: where each row's key and value go, as page × PAGE + place in the page.
    pages: Tensor  # [groups, items × span]
    sources: Tensor  # [items × tile]: the row that each query comes from,
    targets: Tensor  # and the row that its result goes to. For padding that is one past the last.
    visible: Tensor  # [items, tile, span × PAGE]


class PagedAttention:
    """The attention of one pass. The model calls it once for each of `layers`, in order."""

    def __init__(
        self,
        shape: Shape,
        inputs: StagedTensors,
        kinds: Sequence[WindowKind],
        layers: Sequence[tuple[int, int, Tensor]],
    ) -> None:
        self._shape = shape
        self._inputs = inputs
        self._layers = layers
        self._calls = 0
        shift = inputs["requests"][:, 0]
        root = inputs["requests"][:, 1]
        self._slots = self._range(shape.rows) + shift
        self._bases = torch.minimum(self._slots, root)  # A row sees all before its base, and then its lineage.
        self._places = self._bases[:, None] + inputs["lineage"].cumsum(1) - 1  # In the text, of each slot that it sees.
        own = (self._slots - self._bases).clamp(max=shape.tree - 1)
        self.positions = self._places.gather(1, own[:, None])[:, 0].clamp(min=0)
        self._items = [self._plan(index, kind) for index, kind in enumerate(kinds)]
        self._placed: dict[tuple[int, torch.device, int], tuple[_Items, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Each of the three is [1, heads, rows, head size]. The result is [1, rows, heads, head size]."""
        kind, group, storage = self._layers[self._calls]
        self._calls += 1
        _, heads, rows, size = query.shape
        kv_heads = key.shape[1]
        shared = heads // kv_heads  # Query heads for each KV head.
        items, bias = self._on_device(kind, query, shared)
        count = len(bias)
        storage.flatten(0, 1).index_copy_(0, items.writes[group], torch.cat([key, value], 3)[0].transpose(0, 1))
        spans = storage.index_select(0, items.pages[group]).view(count, -1, *storage.shape[2:]).transpose(1, 2)
        # Heads that share keys go in as extra rows, so that no key is repeated for them.
        queries = query[0].unflatten(0, (kv_heads, shared)).transpose(1, 2).index_select(1, items.sources)
        queries = queries.view(kv_heads, count, -1, size).transpose(0, 1)
        scale = options.get("scaling") or size**-0.5
        mixed, log_mass = attend(queries, spans[..., :size], spans[..., size:], bias, scale, options.get("softcap"))

        def by_row(part: Tensor) -> Tensor:
            """[items, kv heads, tile × shared, n] to [items × tile, heads, n]."""
            return torch.unflatten(part, 2, (-1, shared)).transpose(1, 2).reshape(len(items.targets), heads, -1)

        merged = _merge(by_row(mixed), by_row(log_mass[..., None]), items.targets, rows, options.get("s_aux"))
        return merged.to(query.dtype)[None]

    def _plan(self, index: int, kind: WindowKind) -> _Items:
        shape = self._shape
        table = self._inputs[f"pages{index}"]
        tiles = self._inputs[f"tiles{index}"]
        last = table.shape[1] - 1
        own_pages = table[:, (self._inputs["requests"][:, 2 + index] + self._slots // PAGE).clamp(max=last)]
        writes = torch.where(self._inputs["lineage"][:, 0], own_pages, SCRATCH) * PAGE + self._slots % PAGE

        spans = (tiles[:, 3] - tiles[:, 2]) // shape.span + 1
        ends = spans.cumsum(0)
        item = self._range(shape.items[index])
        tile = torch.searchsorted(ends, item, right=True).clamp(max=shape.rows - 1)
        first_row, size, first_page, last_page, origin = tiles[tile, :, None].unbind(1)  # Each is [items, 1].
        logical = first_page + (item - (ends - spans)[tile])[:, None] * shape.span + self._range(shape.span)
        present = logical <= last_page  # An item of padding lies past the last tile's pages.
        pages = torch.where(present, table[:, (origin + logical).clamp(0, last)], BLANK)
        real = (self._range(shape.tile) < size) & present[:, :1]
        sources = first_row + self._range(shape.tile) * real

        slots = (logical[:, :, None] * PAGE + self._range(PAGE)).flatten(1)[:, None, :]
        offsets = slots - self._bases[sources][:, :, None]
        lineage = self._inputs["lineage"]
        earlier = offsets < 0
        if kind.window:
            lineage = lineage & (self._places > self.positions[:, None] - kind.window)
            earlier = earlier & (slots > self.positions[sources][:, :, None] - kind.window)
        in_tree = offsets.clamp(0, shape.tree - 1)
        visible = earlier | (offsets == in_tree) & lineage[sources].gather(2, in_tree)
        targets = torch.where(real, sources, shape.rows)
        return _Items(writes, pages.flatten(1), sources.flatten(), targets.flatten(), visible)

    def _on_device(self, kind: int, query: Tensor, shared: int) -> tuple[_Items, Tensor]:
        """A kind's items, and their bias [items, 1, tile × shared, keys], on the device of this layer."""
        if (name := (kind, query.device, shared)) not in self._placed:
            items = _Items(*[part.to(query.device) for part in self._items[kind]])
            bias = (~items.visible).to(query.dtype) * max(_MASKED, torch.finfo(query.dtype).min)
            self._placed[name] = items, bias[:, :, None].expand(-1, -1, shared, -1).flatten(1, 2)[:, None]
        return self._placed[name]

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._inputs["tokens"].device)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Softmax attention, and the logarithm of each softmax's denominator.

    These are the kernels behind `scaled_dot_product_attention`, which drops that logarithm. None of them makes a plan
    for each shape, as cuDNN's does, and none can cap a score.
    """
    if not softcap and query.is_cuda:
        bias = bias.expand(-1, query.shape[1], -1, -1)
        results = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)
        return results[0], results[1].narrow(2, 0, query.shape[2])  # The kernel pads it.
    if not softcap and query.is_cpu and key.shape[3] == value.shape[3]:
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=bias, scale=scale
        )
        return results[0], results[1]
    scores = (query @ key.transpose(2, 3)).float() * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    return scores.softmax(3).to(value.dtype) @ value, scores.logsumexp(3)


def _merge(mixed: Tensor, log_mass: Tensor, targets: Tensor, rows: int, sinks: Tensor | None) -> Tensor:
    """Weigh each row's results [parts, heads, n] by their softmaxes' masses. A sink is one more, with no value."""
    floor = log_mass.new_full((rows + 1, *log_mass.shape[1:]), torch.finfo(log_mass.dtype).min)
    if sinks is not None:
        floor = sinks.to(log_mass.dtype)[:, None].expand_as(floor)
    peak = floor.scatter_reduce(0, targets[:, None, None].expand_as(log_mass), log_mass, "amax")
    weights = (log_mass - peak.index_select(0, targets)).exp_()
    mass = (floor - peak).exp_().index_add_(0, targets, weights)
    total = mass.new_zeros(rows + 1, *mixed.shape[1:]).index_add_(0, targets, mixed * weights)
    return total[:rows] / mass[:rows]
