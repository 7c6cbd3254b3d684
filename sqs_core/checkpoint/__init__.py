"""The one reader of models: Hugging Face checkpoints, LoRA adapters and GGUF files.

The export and every backend go through `Checkpoint`, which gives each of them the shape of the first.
"""

import hashlib
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from sqs_core.checkpoint import files, hub
from sqs_core.checkpoint.config import quantisation, text_option
from sqs_core.checkpoint.formats import Plain, open_format
from sqs_core.checkpoint.source import find
from sqs_core.checkpoint.weights import Weights
from sqs_core.vocabulary import Vocabulary

_HALF_PRECISIONS = {"BF16": "bf16", "F16": "fp16"}


class Checkpoint:
    """A causal language model, named by a hub id or a path. A checkpoint's weights are not downloaded at first."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.source = source = find(model)
        self.name = source.name
        self.folder = source.path.parent if source.is_gguf else source.path
        self._format = open_format(source)
        self.config: dict[str, Any] = self._format.config
        self.is_plain = isinstance(self._format, Plain)  # Others need `converted` before transformers can load them.
        snapshots = [each.snapshot for each in self._format.sources if each.snapshot]
        self.commits = {f"{each.repository}@{each.branch}": each.commit for each in snapshots}
        hub.log_commits(self.commits)

    def revision(self) -> str:
        """Name this version: the hub's commit, or else a digest of the files, weights included."""
        revisions = [source.revision() for source in self._format.sources]
        return revisions[0] if len(revisions) == 1 else hashlib.sha256(repr(revisions).encode()).hexdigest()[:40]

    def stamp(self) -> str:
        """Changes whenever its files do, and takes no time to read."""
        sources = self._format.sources
        return files.stamp_files([path for one in sources for path in ([one.path] if one.snapshot else one.files())])

    def with_weights(self) -> Path:
        """Return the folder of a plain checkpoint, once it holds the weights too."""
        assert isinstance(self._format, Plain)
        return self._format.with_weights()

    def weights(self) -> Weights:
        return self._format.weights()

    def precision(self) -> str:
        """The smallest that holds its matrices as they are. Their own types decide, since a config may be wrong."""
        if quantisation(self.config):  # Its kernels compute in half precision.
            stated = text_option(self.config, "dtype") or text_option(self.config, "torch_dtype")
            return "fp16" if stated == "float16" else "bf16"
        kinds = {each.kind for each in self.weights().values() if len(each.shape) == 2 and "F" in each.kind}
        return _HALF_PRECISIONS.get(kinds.pop(), "fp32") if len(kinds) == 1 else "fp32"

    def min_parameters(self) -> int:
        """A lower bound that needs no download: the bytes of its shards, as if each value took four."""
        path = self._format.sources[-1].path / "model.safetensors.index.json"
        with files.reading("total_size", path):
            return int((files.read_json(path).get("metadata") or {}).get("total_size") or 0) // 4

    def sampling(self) -> dict[str, float]:
        """The settings that its makers chose, by the names of `Sampling`."""
        return self._format.sampling()

    def tokenizer(self, width: int, *, trust_remote_code: bool = False) -> tuple[Tokenizer, Vocabulary]:
        """Return a tokenizer that needs no other file, and its vocabulary. The output layer has `width` rows."""
        text = self._format.text(width, trust_remote_code)
        return text.tokenizer, text.vocabulary(width)
