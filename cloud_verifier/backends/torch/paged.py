"""Runs all requests of a pass as one sequence through a transformers model, with attention over a paged pool."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from cloud_verifier.backends import Rows
from cloud_verifier.backends.staging import StagedTensors, Staging
from cloud_verifier.backends.torch.attention import PagedAttention
from cloud_verifier.backends.torch.graphs import Graphs, Recorder
from cloud_verifier.backends.torch.layout import Segment, Shape, lay_out, segment_of
from cloud_verifier.backends.torch.pool import KvLayout, Pool

PAGED = "sqs_paged"  # The name of our attention in transformers, and of the keyword that hands a pass's down to it.
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNSUPPORTED_OPTIONS = "alibi", "position_bias", "indices"

Attention = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


class PagedNetwork:
    """What any network needs to run over a pool: the pool, and the graphs and inputs that hold its addresses."""

    def __init__(self, layers: Sequence[KvLayout], chunk: int, device: torch.device) -> None:
        self.pool = Pool(layers, chunk)
        self.graphs = Graphs(None)
        self.device = device
        self._staging = Staging(device)

    def allocate(self, size: int, recorder: Recorder | None = None) -> None:
        """Take a new pool of `size` bytes. The graphs go with the old one, whose addresses they hold."""
        self.graphs = Graphs(recorder)
        self.pool.allocate(size)

    def stage(self, batch: Sequence[Segment], **columns: list[int]) -> tuple[Shape, StagedTensors]:
        """`columns` are further inputs with a number for each row. Padding has 0."""
        self.pool.apply_moves()
        for rows in batch:
            self.pool.grow(rows.cache, rows.end)
        shape, arrays = lay_out(batch, self.pool.kinds)
        for name, column in columns.items():
            arrays[name] = np.array(column + [0] * (shape.rows - len(column)), np.int64)
        return shape, self._staging.upload(arrays)

    def attention(self, shape: Shape, inputs: StagedTensors) -> PagedAttention:
        return PagedAttention(shape, inputs, self.pool.kinds, self.pool.layers)


class PagedRunner(PagedNetwork):
    def __init__(self, model: Any, context: int, chunk: int, max_rows: int) -> None:
        """Raises NotImplementedError for a model whose attention is more than a softmax over a window."""
        self._model = model
        self._spread = len({weight.device for weight in model.parameters()}) > 1
        layers, logits = self._trace_layers(context)
        super().__init__(layers, chunk, model.device)
        self._logits = logits.new_empty(max_rows, logits.shape[-1])  # Every graph writes here.
        self.replays = False  # Whether the pass that was last started has a graph.
        self.cache_bytes = self.pool.cache_bytes
        self.open = self.pool.open
        self.release = self.pool.release
        self.can_rewind = self.pool.can_rewind

    def start(self, batch: Sequence[Rows]) -> Callable[[], Tensor]:
        """Its result, when called, gives the scored rows' logits, then padding. The next pass overwrites them."""
        shape, inputs = self.prepare(batch)
        logits = self._logits[: shape.scored]
        self.replays = shape in self.graphs

        def finish() -> Tensor:
            self.graphs.run(shape, lambda: logits.copy_(self.forward(shape, inputs)))
            return logits

        return finish

    def prepare(self, batch: Sequence[Rows]) -> tuple[Shape, StagedTensors]:
        return self.stage([*map(segment_of, batch)])

    def forward(self, shape: Shape, inputs: StagedTensors) -> Tensor:
        attention = self.attention(shape, inputs)
        if self._spread:  # The model would index its last GPU's rows with a tensor on its first.
            return self._call(inputs["tokens"], attention.positions, 0, attention)[inputs["wanted"]]
        return self._call(inputs["tokens"], attention.positions, inputs["wanted"], attention)

    def keep(self, rows: Rows, path: Sequence[int]) -> None:
        self.pool.keep(rows.cache, root := rows.root, [root + row for row in path])

    def _call(self, tokens: Tensor, positions: Tensor, wanted: Tensor | int, attention: Attention) -> Tensor:
        options = {"use_cache": False, "logits_to_keep": wanted, PAGED: attention}
        logits: Tensor = self._model(tokens[None], position_ids=positions[None], **options).logits[0]
        return logits

    def _trace_layers(self, context: int) -> tuple[list[KvLayout], Tensor]:
        """Run one token, to see what each call of attention stores and what the logits are like."""
        config = self._model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        rope = str(getattr(config, "rope_parameters", ""))
        if not self._model.is_backend_compatible() or kinds - _PLAIN_LAYERS:
            raise NotImplementedError("it has other layers than plain attention")
        if "dynamic" in rope or "longrope" in rope:
            raise NotImplementedError("its rotary scaling follows the longest text in a pass")
        self._model.set_attn_implementation(PAGED)
        zero = torch.zeros(1, dtype=torch.long, device=self._model.device)
        logits = self._call(zero, zero, 1, trace := AttentionTrace(context))
        layers = trace.layers
        slides = "sliding_attention" in kinds or not kinds
        if not layers or (slides and (getattr(config, "sliding_window", None) or None) not in trace.windows):
            raise NotImplementedError("it bypasses the attention interface, or keeps its window in a mask")
        if len({(layer.heads, layer.width) for layer in layers}) > 1:
            raise NotImplementedError("its layers have keys of different shapes")
        return layers, logits


class AttentionTrace:
    """Stands in for attention in a run of one row, and notes what each call would store."""

    def __init__(self, context: int) -> None:
        self.layers: list[KvLayout] = []
        self.windows: set[int | None] = {None}
        self._context = context

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS):
            raise NotImplementedError("its attention has a bias or a selection of its own")
        self.windows.add(window := options.get("sliding_window"))
        window = window if window and window < self._context else 0
        self.layers.append(KvLayout(window, key.shape[1], key.shape[3] + value.shape[3], key.dtype, key.device))
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """transformers hands the model's own keyword arguments down to here, and the pass's attention is among them."""
    return options[PAGED](query, key, value, options), None


AttentionInterface.register(PAGED, _attend)
