"""From a checkpoint to a bundle, by the tuned graph where there is one and by optimum where there is not."""

import errno
from dataclasses import replace
from pathlib import Path

import numpy as np

from export import traced
from export.config import Config
from export.reference import softmax
from export.staging import rename_by_hash, staged
from export.tuned import Progress, TunedExport, check_family
from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.config import context_length
from sqs_core.checkpoint.weights import Array, count_parameters
from sqs_core.errors import InputError, ModelError, UnsupportedError
from sqs_core.model.bundle import MANIFEST, Bundle, Manifest, Reference
from sqs_core.model.converted import converted
from sqs_core.model.decoder import Decoder
from sqs_core.model.memory import BYTES_PER_WEIGHT, check_fits

_SAMPLE_TOKENS = 192
_REFERENCE_ROWS = 16
_REFERENCE_IDS = 32
_UNSTATED_CONTEXT = 2048
# Two model-written passages, kept apart so that the distance is an honest one. This one shows the rounding
# which directions each layer's inputs take.
_CALIBRATION = (
    'Rain had fallen all night, so Maria took the 7:45 train instead of cycling. "Are you coming tomorrow?" she asked.'
    "\n\n1. Prices rose by 3% in March, officials said.\n2. Water boils at a lower temperature on a mountain because "
    "the air pressure is lower.\n\ndef area(r):\n    return 3.14 * r ** 2\n\nI think we should try again, although "
    "nobody knows whether it will work. The old bridge was built by a company of soldiers during the war, and it has "
    "carried traffic ever since. Engineers who examined it found that the stone had worn less than they expected. "
    "Many of the families in the valley still keep sheep, and in the summer they move them up to the high pastures. "
    "If you want to learn a language, the best thing you can do is speak it every day, even when you make mistakes."
)

# This one measures the finished bundle against fp32.
_CHECK = (
    "The village library opens at nine on weekdays and closes a little after five. Most people come in to borrow a "
    "book or to read the paper, but some just want a warm place to sit. Last year the council found enough money to "
    "repair the roof, and the work was finished before the first snow. There are now plans for a second reading room, "
    "which would give children somewhere quiet to do their homework after school."
)


def build(model: str, destination: Path, precision: str | None, exporter: str, progress: Progress) -> Bundle:
    """Export `model`, a hub id or a path. `exporter` is auto, tuned or optimum."""
    checkpoint = Checkpoint(model)
    export = _Export(checkpoint, destination, progress)
    try:
        if exporter != "optimum" and not export.given_graph:
            try:
                return export.tuned(precision or "int8")
            except UnsupportedError as error:
                if exporter == "tuned":
                    raise
                if not traced.has_optimum():
                    raise UnsupportedError(f"{error}; to export it with optimum, {traced.INSTALL}") from None
        if precision not in (None, "fp32"):
            raise InputError(f"optimum's graphs are fp32 and for the CPU, not {precision}: drop --precision, or CUDA")
        return export.traced()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ModelError(f"the disk is full: free some space, or write {destination.name} elsewhere") from None
        raise


class _Export:
    def __init__(self, checkpoint: Checkpoint, destination: Path, progress: Progress) -> None:
        self._checkpoint = checkpoint
        self._fields = checkpoint.config
        self._destination = destination
        self._progress = progress
        self.given_graph = traced.exported_graph(checkpoint.folder) if checkpoint.is_plain else None

    def tuned(self, precision: str) -> Bundle:
        check_family(self._fields)
        name, width = self._checkpoint.model, BYTES_PER_WEIGHT[precision]
        check_fits(name, self._checkpoint.min_parameters() * width, precision)  # Before the download.
        weights = self._checkpoint.weights()
        check_fits(name, count_parameters(weights) * width, precision)  # The export ends by running the bundle.
        tuned = TunedExport(self._fields, weights)
        model = tuned.model
        self._read_tokenizer(model.context, model.vocabulary_size)
        with staged(self._destination) as stage:
            logits = tuned.write(stage, precision, self._encode(_CALIBRATION), self._encode(_CHECK), self._progress)
            manifest = self._manifest(stage, "tuned", precision, (model.layers, model.kv_heads, model.head_size))
            self._finish(stage, manifest, softmax(logits[:, : self._vocabulary.size]))
        return Bundle(self._destination)

    def traced(self) -> Bundle:
        self._read_tokenizer(context_length(self._fields) or _UNSTATED_CONTEXT, Config(self._fields).get("vocab_size"))
        with staged(self._destination) as stage:
            self._progress("with optimum", 0, 2)
            graph = self.given_graph or traced.trace(self._plain_folder(), stage / "optimum")
            self._progress("writing the bundle", 1, 2)
            self._finish(stage, self._manifest(stage, "traced", "fp32", traced.copy_graph(graph, stage)), None)
        return Bundle(self._destination)

    def _plain_folder(self) -> Path:
        checkpoint = self._checkpoint
        return checkpoint.with_weights() if checkpoint.is_plain else converted(checkpoint, "fp32")

    def _read_tokenizer(self, context: int, width: object) -> None:
        self._context = context
        if not isinstance(width, int):
            raise ModelError("vocab_size in config.json must be a whole number")
        self._tokenizer, self._vocabulary = self._checkpoint.tokenizer(width)

    def _encode(self, text: str) -> list[int]:
        known = [token for token in self._tokenizer.encode(text).ids if token < self._vocabulary.size]
        return known[: min(_SAMPLE_TOKENS, self._context)] or [0]

    def _manifest(self, stage: Path, layout: str, precision: str, cache: tuple[int, int, int]) -> Manifest:
        (stage / "tokenizer.json").write_text(self._tokenizer.to_str(), encoding="utf-8")
        files = {path.stem: rename_by_hash(path) for path in sorted(stage.iterdir())}
        origin = self._checkpoint.name, self._checkpoint.revision(), str(self._fields.get("model_type"))
        reference = Reference(self._encode(_CHECK), [], [])
        manifest = Manifest(*origin, precision, self._context, *cache, self._vocabulary, files, reference)
        return replace(manifest, layout=layout, sampling=self._checkpoint.sampling(), commits=self._checkpoint.commits)

    def _finish(self, stage: Path, manifest: Manifest, expected: Array | None) -> None:
        """Run the bundle as a user will, and record the reference logits and the bundle's distance from them."""
        (stage / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
        decoder = Decoder(Bundle(stage), provider="cpu")
        sample = manifest.reference.tokens
        if not np.isfinite(logits := decoder.run(decoder.open(), sample, len(sample))).all():
            raise ModelError(f"the model gives NaN or infinite logits in {manifest.precision}")
        del decoder  # Windows cannot move a file that is mapped.
        distance = None if expected is None else float(np.abs(softmax(logits) - expected).sum(axis=1).mean() / 2)
        rows = (softmax(logits) if expected is None else expected)[-_REFERENCE_ROWS:]
        ids = np.argsort(-rows, axis=1)[:, :_REFERENCE_IDS]
        kept = np.log(np.maximum(np.take_along_axis(rows, ids, axis=1), 1e-30), dtype=np.float64).round(5)
        manifest = replace(manifest, reference=Reference(sample, ids.tolist(), kept.tolist()), distance=distance)
        (stage / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
