"""Fill in the middle: the prompt that asks a code model for what lies between a prefix and a suffix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer

from sqs_core.errors import InputError


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    begun: str = ""  # The start of the middle.
    files: tuple[tuple[str, str], ...] = ()  # The name and text of other code that may help.

    @property
    def texts(self) -> list[str]:
        return [self.prefix, self.suffix, self.begun, *(text for file in self.files for text in file)]


class _InfillMarkers(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # With none, the answer goes straight on from the prefix.
    suffix_first: bool = False


_FAMILIES = (
    _InfillMarkers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _InfillMarkers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    _InfillMarkers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _InfillMarkers("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _InfillMarkers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _InfillMarkers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _InfillMarkers("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model's end tokens are often not those with which it was taught to end a middle.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "▁<EOT>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    *_REPOSITORY,
    *_NEXT_FILE,
)


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, encode: Callable[[str], list[int]]) -> None:
        """`encode` must read no control token in a text."""
        self._id = tokenizer.token_to_id
        self._encode = encode
        known = (each for each in _FAMILIES if None not in (self._id(each.prefix), self._id(each.suffix)))
        self._markers = next(known, None)

    @property
    def end_tokens(self) -> list[int]:
        return self._ids(*_ENDS, *(self._markers or ())[:3])

    def encode(self, infill: Infill) -> list[int]:
        if not (markers := self._markers):
            raise InputError(
                "the target has no tokens for filling in the middle, so it cannot take a suffix: "
                "serve a code model such as Qwen2.5-Coder"
            )
        prefix = self._ids(markers.prefix) + self._encode(infill.prefix + ("" if markers.middle else infill.begun))
        suffix = self._ids(markers.suffix) + self._continuation(infill.suffix)
        middle = self._ids(markers.middle) + self._continuation(infill.begun) if markers.middle else []
        return [*self._other_files(infill), *(suffix + prefix if markers.suffix_first else prefix + suffix), *middle]

    def _other_files(self, infill: Infill) -> Iterator[int]:
        """They come first, so that their part of the cache outlasts each keystroke."""
        if not infill.files:
            return
        separator = self._ids(*_NEXT_FILE)[:1]
        if separator and (repository := self._ids(*_REPOSITORY)[:1]):
            yield from repository + self._encode("project\n")
        for name, text in infill.files:
            yield from separator + self._encode(f"{name}\n{text}" if separator else f"{text}\n\n")
        yield from separator and separator + self._encode("file\n")

    def _continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text. It joins nothing to a line break."""
        lead = self._encode("\n")
        tokens = self._encode("\n" + text) if len(lead) > 1 else []
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._encode(text)

    def _ids(self, *names: str) -> list[int]:
        return [token for name in names if (token := self._id(name)) is not None]
