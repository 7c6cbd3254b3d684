"""Checks the tokenizer that edges will get against llama.cpp's own."""

from tokenizers import Tokenizer

from cloud_verifier.backends.llama.library import LlamaModel
from sqs_core.errors import ModelError

_SAMPLES = (
    "The ferry leaves at 7:45, and we'll pay $1234.50 (or 38%) for it. Don't be late!",
    "def total_price(tickets):\n    if not tickets:\n\t\treturn {'sum': [0]}  # getTotal\n\n\nprint(a/b)\r\n",
    "Grüße aus Köln, ça va? Привет, мир. 你好世界 こんにちは 안녕 🙂",
)


def check_tokenizer(tokenizer: Tokenizer, model: LlamaModel) -> None:
    for sample in _SAMPLES:
        ours = tokenizer.encode(sample)
        # llama.cpp ends the process at a character that the vocabulary cannot spell.
        if tokenizer.decode(ours.ids) == sample and ours.ids != model.tokenize(sample):
            raise ModelError(
                f"the tokenizer read from {model.path} splits {sample[:24]!r}... otherwise than llama.cpp does, "
                "so prompts would be misread: convert the model again, or name the checkpoint that it was made from"
            )
