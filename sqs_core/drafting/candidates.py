"""The drafts that `--draft auto` knows, and which of them suit a target."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from sqs_core.vocabulary import Vocabulary

_SIZE = re.compile(r"(?<![\d.])(\d+(?:\.\d+)?)([bm])(?![a-z\d])")


@dataclass(frozen=True)
class Candidate:
    model: str
    millions: int  # Of parameters.
    megabytes: int  # To download.


@dataclass(frozen=True)
class Family:
    """Known by the id of one token, which a fine-tune, a quantised copy or a renamed folder keeps."""

    token: str
    id: int
    chat: Candidate
    base: Candidate


_DISTILGPT2 = Candidate("distilbert/distilgpt2", 82, 353)
_QWEN3 = Candidate("Qwen/Qwen3-0.6B", 600, 1503), Candidate("Qwen/Qwen3-0.6B-Base", 600, 1192)
_GEMMA3 = Candidate("google/gemma-3-270m-it", 270, 536), Candidate("google/gemma-3-270m", 270, 536)

# The first that matches counts, since Qwen3 has all of Qwen2.5's tokens. The last also drafts for any other family.
FAMILIES = (
    Family("<think>", 151667, *_QWEN3),
    # Qwen3.5 and later. Its own small models have recurrent layers, which cannot score a tree.
    Family("<think>", 248068, *_QWEN3),
    Family(
        "<|vision_start|>",
        151652,
        Candidate("Qwen/Qwen2.5-0.5B-Instruct", 500, 988),
        Candidate("Qwen/Qwen2.5-0.5B", 500, 988),
    ),
    Family(
        "<|start_header_id|>",
        128006,
        Candidate("meta-llama/Llama-3.2-1B-Instruct", 1236, 2472),
        Candidate("meta-llama/Llama-3.2-1B", 1236, 2472),
    ),
    Family("<start_of_turn>", 105, *_GEMMA3),
    Family("<|turn>", 105, *_GEMMA3),  # Gemma 4, whose own smallest model has 5 billion parameters.
    Family("<|endoftext|>", 50256, _DISTILGPT2, _DISTILGPT2),
    Family(
        "<repo_name>",
        3,
        Candidate("HuggingFaceTB/SmolLM2-135M-Instruct", 135, 269),
        Candidate("HuggingFaceTB/SmolLM2-135M", 135, 269),
    ),
)
_UNSTATED_MILLIONS = {"gpt2": 124, "distilgpt2": 82}  # Small targets whose names give no size.


class NoGainError(Exception):
    """Its message says why no candidate can speed a target up."""


def for_target(tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[Candidate]:
    """The family's own draft, and then the one for any family. Each is a chat model if the target is."""
    chat = _is_chat_model(tokenizer, vocabulary)
    return list(dict.fromkeys(family.chat if chat else family.base for family in (*_own(tokenizer), FAMILIES[-1])))


def has_relative(tokenizer: Tokenizer) -> bool:
    """gpt-oss, GLM and DeepSeek have none: no model of theirs is small enough to draft."""
    return bool(_own(tokenizer))


def _own(tokenizer: Tokenizer) -> list[Family]:
    return [family for family in FAMILIES if tokenizer.token_to_id(family.token) == family.id][:1]


def smaller(candidates: Sequence[Candidate], model: str) -> list[Candidate]:
    """A verifier does not report its model's size, so that comes from the name. One that gives none is large."""
    name = model.rpartition("/")[2].lower()
    stated = [float(number) * (1000 if unit == "b" else 1) for number, unit in _SIZE.findall(name)]
    # The 1M of a name such as llama-1M is the length of its context.
    millions = max((size for size in stated if size >= 10), default=_UNSTATED_MILLIONS.get(name, math.inf))
    if found := [candidate for candidate in candidates if candidate.millions < millions]:
        return found
    raise NoGainError("the target is no larger than the drafts that suit it")


def _is_chat_model(tokenizer: Tokenizer, vocabulary: Vocabulary) -> bool:
    """Qwen's base models come with a template too, but do not stop where it ends a turn."""
    template = vocabulary.chat_template or ""
    if "<|im_end|>" in template:
        return tokenizer.token_to_id("<|im_end|>") in vocabulary.end_tokens
    return bool(template)
