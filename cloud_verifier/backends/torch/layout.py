"""Lays a pass out on the host, as a few arrays whose shapes recur.

All requests' rows lie end to end. For attention each request's rows are cut into tiles, and the pages that a tile sees
into spans. One tile against one span is an item, so a long text is many items and a short one is not padded to match.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cloud_verifier.backends import Rows
from cloud_verifier.backends.staging import Arrays, bucket
from cloud_verifier.backends.torch.pool import PAGE, BlockTable, WindowKind

MIN_TREE = 64  # Slots. A pass's tree fits, and so do most of a draft's.
_SPAN_PAGES = {8: 1, 32: 2, 128: 8}  # By the rows in a tile.
_READ_COST = 32  # Fetching a key costs about as much as scoring it against this many rows.


class Segment(NamedTuple):
    """One request's rows, which go into its cache from `start` on. Each sees all before it, or else before `root`."""

    cache: BlockTable
    start: int
    tokens: Sequence[int]
    root: int
    lineage: Sequence[int]  # For each of the last rows, which are scored, bit k says that it also sees slot root + k.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def segment_of(rows: Rows) -> Segment:
    lineage: list[int] = []
    for row, parent in enumerate(rows.parents):
        lineage.append(lineage[parent] | 1 << row if row else 1)
    return Segment(rows.cache, rows.start, rows.tokens, rows.root, lineage)


class Shape(NamedTuple):
    """All that a recorded pass depends on."""

    rows: int
    scored: int
    tree: int  # Slots, from a root on.
    tile: int  # Rows.
    span: int  # Pages.
    items: tuple[int, ...]  # For each kind of layer.


def lay_out(batch: Sequence[Segment], kinds: Sequence[WindowKind]) -> tuple[Shape, Arrays]:
    """Return the shape of the pass, and its inputs. Those with a number are for that kind of layer.

    tokens     [rows]
    lineage    [rows, tree]       Whether the row sees slot min(its own, root) + k. Padding sees none.
    requests   [rows, 2 + kinds]  Slot in the cache less index in the pass; root; for each kind, origin.
    wanted     [scored]           The rows whose logits are needed.
    pages{n}   [groups, items × span]  A request's page p is at its origin + p.
    tiles{n}   [rows, 5]          First row, rows, first page, last page, origin.
    """
    sizes = [len(rows.tokens) for rows in batch]
    count = bucket(sum(sizes))
    tile, span = _tiling(batch, sizes)
    tokens: list[int] = []
    lineage: list[int] = []
    wanted: list[int] = []
    requests = []
    for rows in batch:
        requests.append([rows.start - len(tokens), rows.root])
        tokens += rows.tokens
        first_scored = len(tokens) - len(rows.lineage)
        wanted += range(first_scored, len(tokens))
        lineage += [1] * (first_scored - len(lineage))
        lineage += rows.lineage

    arrays: Arrays = {}
    items = []
    for index, kind in enumerate(kinds):
        pages, tiles = _pages_and_tiles(batch, requests, index, kind, tile)
        needed = sum([(last - first) // span + 1 for _, _, first, last, _ in tiles])
        items.append(1 << (needed - 1).bit_length())
        arrays[f"pages{index}"] = np.zeros((kind.groups, items[-1] * span), np.int64)
        np.concatenate(pages, axis=1, out=arrays[f"pages{index}"][:, : sum([each.shape[1] for each in pages])])
        arrays[f"tiles{index}"] = np.full((count, 5), (0, 0, 0, -1, 0), np.int64)
        arrays[f"tiles{index}"][: len(tiles)] = tiles

    scored = count if 4 * len(wanted) > count else -(-count // 4)
    padding = count - len(tokens)
    arrays["tokens"] = np.array(tokens + [0] * padding, np.int64)
    tree = max(MIN_TREE, 1 << (max(lineage).bit_length() - 1).bit_length())
    packed = b"".join([bits.to_bytes(tree // 8, "little") for bits in lineage + [0] * padding])
    arrays["lineage"] = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(bool).reshape(-1, tree)
    arrays["requests"] = np.array([*requests, [0] * len(requests[0])], np.int64).repeat([*sizes, padding], axis=0)
    arrays["wanted"] = np.array(wanted + [0] * (scored - len(wanted)), np.int64)
    return Shape(count, scored, tree, min(tile, count), span, tuple(items)), arrays


def _tiling(batch: Sequence[Segment], sizes: list[int]) -> tuple[int, int]:
    """Small tiles fetch a text once for each, and large ones score rows of padding."""

    def cost(tiling: tuple[int, int]) -> int:
        tile, span = tiling
        items = [-(-size // tile) * -(-rows.end // (span * PAGE)) for rows, size in zip(batch, sizes, strict=True)]
        return sum(items) * span * (_READ_COST + tile)

    smallest = min(_SPAN_PAGES.items())
    return smallest if max(sizes) <= smallest[0] else min(_SPAN_PAGES.items(), key=cost)


def _pages_and_tiles(
    batch: Sequence[Segment], requests: list[list[int]], index: int, kind: WindowKind, tile: int
) -> tuple[list[np.ndarray], list[tuple[int, int, int, int, int]]]:
    """It also appends to each of `requests` its origin."""
    pages = []
    tiles = []
    listed = 0
    window = kind.window
    for rows, request in zip(batch, requests, strict=True):
        shift, root = request[:2]
        end = rows.end
        table = rows.cache.pages[index]
        first = max(0, min(rows.start, root) - window + 1) // PAGE if window else 0
        stop = -(-end // PAGE)
        pages.append(table[:, first:stop] if stop <= kind.ring else table.take(range(first, stop), 1, mode="wrap"))
        request.append(origin := listed - first)
        listed += stop - first
        for start in range(rows.start, end, tile):
            size = min(tile, end - start)
            # A row of a tree may be as shallow as the root, wherever it lies.
            oldest = max(0, min(start, root) - window + 1) if window else 0
            newest = start + size - 1 if start + size <= root else end - 1  # In a block, a row sees later ones too.
            tiles.append((start - shift, size, oldest // PAGE, newest // PAGE, origin))
    return pages, tiles
