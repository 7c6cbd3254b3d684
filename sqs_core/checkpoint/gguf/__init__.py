"""Translates llama.cpp's GGUF files into what transformers would have saved."""

from sqs_core.checkpoint.config import sampling_settings
from sqs_core.checkpoint.gguf.config import read_config
from sqs_core.checkpoint.gguf.file import GgufFile
from sqs_core.checkpoint.gguf.tensors import read_weights
from sqs_core.checkpoint.gguf.tokenizer import read_text
from sqs_core.checkpoint.source import Location
from sqs_core.checkpoint.tokenizer import TextSetup
from sqs_core.checkpoint.weights import Weights


class Gguf:
    def __init__(self, source: Location) -> None:
        self.sources = [source]
        self._file = GgufFile(source.path)
        with self._file.checked():
            self.config = read_config(self._file)

    def weights(self) -> Weights:
        with self._file.checked():
            return read_weights(self._file, self.config)

    def sampling(self) -> dict[str, float]:
        return sampling_settings(self._file.generation_config(), self._file.path)

    def text(self, width: int, trust_remote_code: bool) -> TextSetup:
        with self._file.checked():
            return read_text(self._file)
