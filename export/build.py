"""From a checkpoint to a bundle."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from export import checkpoint
from export.config import Config, UnsupportedError
from export.families import FAMILIES
from export.graph import Graph
from export.reference import Forward, softmax
from export.samples import CALIBRATION, CHECK
from export.staging import seal, staged
from export.tokenizer import read_tokenizer
from export.transformer import Array, Transformer
from export.writer import Writer
from sqs_core.errors import ModelError
from sqs_core.model.bundle import MANIFEST, Bundle, Manifest, Reference
from sqs_core.model.decoder import Decoder

Progress = Callable[[str, int, int], None]  # What is under way, steps done, steps in all.

_SAMPLE_TOKENS, _REFERENCE_ROWS, _REFERENCE_IDS = 192, 16, 32
# Masks and rotary tables that older checkpoints stored beside their weights.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


def build(model: str, destination: Path, precision: str, progress: Progress) -> Bundle:
    """Export `model`, a hub id or a folder."""
    fields = checkpoint.read_json(checkpoint.locate(model, weights=False) / "config.json")
    family = _family(model, fields.get("model_type"), fields.get("architectures") or [])
    folder = checkpoint.locate(model)
    config, tensors = Config(fields), checkpoint.Tensors(folder)
    config.one_of("quantization_config", [None], None)
    transformer = FAMILIES[family](config, tensors)
    config.refuse_the_rest()
    if transformer.head_size % (multiple := 8 if transformer.frequencies is None else 16):
        raise UnsupportedError(f"the tuned graph needs a head size in steps of {multiple}, not {transformer.head_size}")
    tokenizer, vocabulary = read_tokenizer(folder, config.get("vocab_size"))
    length = min(_SAMPLE_TOKENS, transformer.context)
    calibration, sample = (
        [token for token in tokenizer.encode(text).ids if token < vocabulary.size][:length] or [0]
        for text in (CALIBRATION, CHECK)
    )

    with staged(destination) as stage:
        logits = _write_graph(stage, transformer, precision, calibration, sample, progress)
        if unused := sorted(name for name in tensors.unread if not _BUFFERS.search(name)):
            raise UnsupportedError(f"the tuned graph has no use for tensor {unused[0]}, so it would be another model")
        expected = softmax(logits[:, : vocabulary.size])
        tokenizer.save(str(stage / "tokenizer.json"), pretty=False)
        manifest = Manifest(
            source=checkpoint.display_name(model),
            revision=checkpoint.revision(folder),
            family=family,
            precision=precision,
            context=transformer.context,
            layers=transformer.layers,
            kv_heads=transformer.kv_heads,
            head_size=transformer.head_size,
            vocabulary=vocabulary,
            files={path.stem: seal(path) for path in sorted(stage.iterdir())},
            reference=_reference(sample, expected),
            distance=0.0,
        )
        (stage / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
        manifest = replace(manifest, distance=_distance(Bundle(stage), sample, expected))
        (stage / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
    return Bundle(destination)


def _family(model: str, model_type: object, architectures: list[str]) -> str:
    if architectures and not any(re.search("CausalLM|LMHead|^(GPT2|GPTNeo)Model$", name) for name in architectures):
        raise ModelError(f"{model} is a {architectures[0]}, not a causal language model")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(
            f"there is no tuned graph for model_type {model_type!r}, only for {', '.join(FAMILIES)}; "
            "`sqs-cloud --backend torch` can still serve this model as a target"
        )
    return model_type


def _write_graph(
    stage: Path, model: Transformer, precision: str, calibration: list[int], sample: list[int], progress: Progress
) -> Array:
    """Return the fp32 logits of `sample`, worked out from the same single reading of the weights."""
    steps = model.layers + 2
    with (stage / "weights.bin").open("wb") as weights:
        writer = Writer(weights)
        graph, rehearsal, forward = Graph(writer, model, precision), Forward(model, calibration), Forward(model, sample)
        table = model.embedding()
        for consumer in (graph, rehearsal, forward):
            consumer.embed(table)
        for index in range(model.layers):
            progress(f"layer {index + 1} of {model.layers}", index, steps)
            block = model.block(index)
            try:
                forward.block(block)
            except ValueError as error:
                raise ModelError(f"the tensors of layer {index} do not have the shapes in config.json") from error
            graph.block(index, rehearsal.block(block))
        progress("output layer", steps - 2, steps)
        table = model.output()
        graph.output(table, rehearsal.standardised(model.final_norm))
    (stage / "graph.onnx").write_bytes(writer.model().SerializeToString())
    progress("checking against fp32", steps - 1, steps)
    return forward.output(table)


def _reference(sample: list[int], expected: Array) -> Reference:
    rows = expected[-_REFERENCE_ROWS:]
    ids = np.argsort(-rows, axis=1)[:, :_REFERENCE_IDS]
    logits = np.log(np.maximum(np.take_along_axis(rows, ids, axis=1), 1e-30), dtype=np.float64)
    return Reference(sample, ids.tolist(), logits.round(5).tolist())


def _distance(bundle: Bundle, sample: list[int], expected: Array) -> float:
    decoder = Decoder(bundle)
    logits = decoder.run(decoder.open(), sample, len(sample))
    if not np.isfinite(logits).all():
        raise ModelError(f"the model gives NaN or infinite logits in {bundle.manifest.precision}")
    return float(np.abs(softmax(logits) - expected).sum(axis=1).mean() / 2)
