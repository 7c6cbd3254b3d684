"""Reads a checkpoint's tokenizer, and the facts about it that are spread over its other files."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from export.checkpoint import read_json
from export.config import UnsupportedError
from sqs_core.errors import ModelError
from sqs_core.model.vocabulary import Vocabulary, added_tokens, fingerprint

_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


def read_tokenizer(folder: Path, width: int, loaded: Tokenizer | None = None) -> tuple[Tokenizer, Vocabulary]:
    """`width` is the number of rows in the model's output layer."""
    tokenizer = loaded or _load(folder)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = read_json(folder / "config.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    for index, fields in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.id_to_token(int(index)) is None:
            tokenizer.add_tokens([AddedToken(**fields)])

    special = {}
    for name in _NAMES:
        token, index = settings.get(name), config.get(f"{name}_id")
        if name not in settings and isinstance(index, int) and index >= 0:
            token = tokenizer.id_to_token(index)
        if token:
            special[name] = token["content"] if isinstance(token, dict) else token

    added = added_tokens(tokenizer)
    size = min(width, max(tokenizer.get_vocab().values()) + 1)
    ends = read_json(folder / "generation_config.json").get("eos_token_id", config.get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.token_to_id(special.get("eos_token", ""))]
    probe = tokenizer.encode("a")
    return tokenizer, Vocabulary(
        size=size,
        fingerprint=fingerprint(tokenizer, {token.id for token in added}),
        added_tokens=added,
        special_tokens=special,
        start_tokens=tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)]),
        end_tokens=tuple(sorted({end for end in ends if end is not None and 0 <= end < size})),
        chat_template=_chat_template(folder, settings),
    )


def _load(folder: Path) -> Tokenizer:
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if not whole.is_file() and not (vocab.is_file() and merges.is_file()):
        raise UnsupportedError(f"{folder} has no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt")
    try:
        if whole.is_file():
            return Tokenizer.from_file(str(whole))
        tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"the tokenizer in {folder} is damaged: {error}") from None
    # The two-file form is GPT-2's byte-level BPE.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if tokenizer.token_to_id("<|endoftext|>") is not None:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template or None
