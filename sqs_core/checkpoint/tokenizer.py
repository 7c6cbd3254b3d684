"""Builds one whole tokenizer from the files over which a checkpoint spreads it."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sqs_core.checkpoint.files import read_json, read_text
from sqs_core.checkpoint.tokenizer_config import FAMILY_CLASSES, GPT2, QWEN2, TokenizerConfig
from sqs_core.errors import ModelError
from sqs_core.vocabulary import Vocabulary, added_tokens, fingerprint

_log = logging.getLogger(__name__)

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TextSetup:
    """All that a model's files say of text."""

    tokenizer: Tokenizer
    named: dict[str, str]  # Special tokens, by names such as "bos_token".
    ends: list[int]
    templates: dict[str, str]  # By name.
    response_template: str | None = None

    def vocabulary(self, width: int) -> Vocabulary:
        """For an output layer of `width` rows."""
        tokenizer = self.tokenizer
        size = min(width, max(tokenizer.get_vocab().values()) + 1)
        added = added_tokens(tokenizer)
        probe = tokenizer.encode("a")
        return Vocabulary(
            size=size,
            fingerprint=fingerprint(tokenizer, {token.id for token in added}),
            added_tokens=added,
            special_tokens=self.named,
            start_tokens=tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)]),
            end_tokens=tuple(sorted({end for end in self.ends if 0 <= end < size})),
            chat_template=self.templates.get("default") or None,
            tool_template=self.templates.get("tool_use") or None,
            response_template=self.response_template,
        )


def read_tokenizer(folder: Path, settings: TokenizerConfig) -> Tokenizer | None:
    """Read tokenizer.json, or the two files of GPT-2 and Qwen2. Return None if only transformers can read it."""
    if (path := folder / "tokenizer.json").is_file():
        text = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{path} is damaged, or needs a newer `tokenizers`: {error}") from None
        _add_tokens(tokenizer, settings, folder)
        return tokenizer

    has_both = (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()
    has_known_rules = settings.family in FAMILY_CLASSES and settings.class_name in (GPT2, QWEN2, "")
    if not has_both or not has_known_rules or settings.fields.get("auto_map"):
        return None
    if not settings.class_name:
        _log.warning(
            "warning: %r names no tokenizer_class in tokenizer_config.json, so its text is split by GPT-2's rules",
            str(folder),
        )
    tokenizer = _from_two_files(folder, settings)
    _add_tokens(tokenizer, settings, folder)
    if not settings.class_name and tokenizer.token_to_id("<|endoftext|>") is not None:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    # tokenizer.json has its own post-processor for this, and so `add_bos_token` counts only without that file.
    adds = [name for name in ("bos_token", "eos_token") if settings.fields.get(f"add_{name}")]
    surround(tokenizer, {name: settings.named[name].content for name in adds if name in settings.named})
    return tokenizer


def convert_tokenizer(source: str, revision: str | None, trust_remote_code: bool) -> tuple[Tokenizer, dict[str, str]]:
    """Return AutoTokenizer's tokenizer for a folder or a hub id, and its named special tokens."""
    if not find_spec("transformers"):
        raise ModelError(
            f"{source} has no tokenizer.json, nor the vocab.json and merges.txt of a GPT-2 or Qwen2 tokenizer: "
            "add its tokenizer.json, or `pip install transformers sentencepiece` to convert another kind"
        )
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
        tokenizer: Tokenizer = loaded.backend_tokenizer
    except Exception as error:  # Each converter has errors of its own.
        raise ModelError(f"{source} has no tokenizer.json, and transformers cannot make one: {error}") from error
    # Given no files, a tokenizer class makes up a vocabulary of its special tokens, and encodes all text as nothing.
    if tokenizer.get_vocab().keys() <= loaded.get_added_vocab().keys():
        raise ModelError(f"{source} has no tokenizer: copy tokenizer.json there from the model that it was made from")
    return tokenizer, {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}


def _from_two_files(folder: Path, settings: TokenizerConfig) -> Tokenizer:
    table = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    if not any(lines):  # Even a tokenizer with no merges has the line with the version.
        raise ModelError(f"{folder / 'merges.txt'} is empty: download it again")
    try:
        tokenizer = Tokenizer(models.BPE(table, merges))  # type: ignore[arg-type]
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"vocab.json or merges.txt in {folder} is damaged: {error}") from None
    prefix = bool(settings.fields.get("add_prefix_space"))
    if settings.class_name == QWEN2:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(prefix, use_regex=False)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(prefix)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, settings: TokenizerConfig, folder: Path) -> None:
    """A new token takes the next free id, whatever id the files give it. A known one only has its flags updated."""
    own = tokenizer.get_added_tokens_decoder()
    numbered = settings.numbered | own if settings.is_legacy else own | settings.numbered
    tokens = [token for _, token in sorted(numbered.items())]
    names = {token.content for token in settings.named.values()}
    for token in tokens:
        if token.content in names:
            token.special = True
    special = list({repr(token): token for token in [*settings.named.values(), *settings.unnamed]}.values())
    known = {token.content for token in tokens}
    tokenizer.add_tokens(tokens + [token for token in special if token.content not in known])
    if settings.class_name == QWEN2:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special])

    for stated, token in sorted(settings.numbered.items()):
        if (given := tokenizer.token_to_id(token.content)) != stated:
            _log.warning(
                "warning: the files in %r disagree on the id of %r: it is %s, not %s",
                *(str(folder), token.content, given, stated),
            )
            break


def surround(tokenizer: Tokenizer, added: dict[str, str]) -> None:
    """Put the "bos_token" of `added` before every text, and its "eos_token" after."""
    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos_token", "$A", "eos_token") if piece == "$A" or piece in added],
            special_tokens=[
                {"id": name, "ids": [tokenizer.token_to_id(token)], "tokens": [token]} for name, token in added.items()
            ],
        )
