"""A GGUF file's vocabulary as a tokenizer, with its special tokens and templates."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from sqs_core.checkpoint.files import damaged
from sqs_core.checkpoint.gguf.config import USE_ORIGINAL
from sqs_core.checkpoint.gguf.file import GgufFile
from sqs_core.checkpoint.gguf.splitting import SPLITTING, Splitting
from sqs_core.checkpoint.tokenizer import TextSetup, surround
from sqs_core.errors import ModelError

_SPACE = "▁"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file often names only one end token, so llama.cpp also stops at any of these that the vocabulary has.
_ENDS = re.compile(
    r"<\|(im_end|end|eot|eot_id|eom_id|endoftext|end_of_text|return|calls?|flush|fim_pad|fim_repo|repo_name|file_sep)\|>"
    r"|<(end_of_turn|end_of_utterance|eos|EOT|PAD|REPO|reponame|fim[-_]pad|fim-repo)>|_<EOT>|\[(EOT|EOS|PAD)\]"
    r"|<turn\|>|<\|tool_response>|\[e~\[|<\|ifm\|im_end\|>"
    "|<\uff5cend▁of▁sentence\uff5c>"
)
# No rule for splitting text makes a word of either shape, so such a token can only have been added.
_MARKER = re.compile(r"<[|\uff5c]\S*\w[|\uff5c]>")
_TAG = re.compile(r"</?[A-Za-z]\w*>|\[/?[A-Z][A-Z_]+\]")


def read_text(file: GgufFile) -> TextSetup:
    tokens = list(file.get("tokenizer.ggml.tokens"))
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":  # The converter's names for rows that have no token.
        tokens.pop()
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: str(template) for name, key in keys.items() if (template := file.get(key, ""))}

    def stated(key: str, default: int = -1) -> str | None:
        index = file.get(f"tokenizer.ggml.{key}_token_id", default)
        return tokens[index] if 0 <= index < len(tokens) else None

    named = {name: token for name, key in _NAMED.items() if (token := stated(key))}
    tags = set(_TAG.findall(" ".join([*templates.values(), *named.values()])))
    listed = file.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(tokens))[: len(tokens)]
    kinds = [_true_kind(token, kind, tags) for token, kind in zip(tokens, listed, strict=True)]
    added = {token: kind for token, kind in zip(tokens, kinds, strict=True) if kind in _ADDED and token}
    strips = False
    match file.get("tokenizer.ggml.model"):
        case "gpt2":
            rules = _rules(file)
            tokenizer = _byte_level(file, ids, rules)
            starts = rules.starts
        case "gemma4":
            tokenizer = _with_spaces(_merging(file, ids, byte_fallback=True), prefix=False)
            starts = True
        case "llama":
            usual = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
            named = {name: tokens[index] for name, index in usual.items()} | named
            ordinary = {token: index for token, index in ids.items() if kinds[index] == TokenType.NORMAL}
            tokenizer = _sentencepiece(file, ids, ordinary, named["unk_token"])
            starts = True
            strips = file.architecture == "phi3"  # Phi-3's markers take in the white space after them.
        case other:
            raise ModelError(f"{file.path} has a tokenizer of type {other!r}, which is not read: {USE_ORIGINAL}")

    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED or token in named.values() or bool(_ENDS.fullmatch(token)),
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in added.items()
        ]
    )
    wanted = {"bos_token": starts, "eos_token": False}
    wanted = {name: file.get(f"tokenizer.ggml.add_{name}", usual) for name, usual in wanted.items()}
    wanted["bos_token"] |= file.get("tokenizer.ggml.model") == "gemma4"  # Its early files deny that it needs one.
    surround(tokenizer, {name: named[name] for name in wanted if wanted[name] and name in named})

    ends = {named.get("eos_token"), *map(stated, _END_KEYS), *filter(_ENDS.fullmatch, added)}
    if added.get("</s>") == TokenType.CONTROL:  # In Qwen and Gemma it is HTML's tag.
        ends.add("</s>")
    if ends >= {"<|return|>", "<|call|>"} or ends >= {"<|flush|>", "<|calls|>"}:  # There it parts a turn's messages.
        ends.discard("<|end|>")
    return TextSetup(tokenizer, named, [ids[token] for token in ends if token], templates)


def _true_kind(token: str, kind: int, tags: set[str]) -> int:
    """Converters have typed markers as ordinary tokens, which a prompt would then spell out in pieces."""
    if kind not in (TokenType.NORMAL, TokenType.UNUSED):
        return kind
    if _MARKER.fullmatch(token) or _ENDS.fullmatch(token):
        return TokenType.CONTROL
    return TokenType.USER_DEFINED if token in tags else kind


def _rules(file: GgufFile) -> Splitting:
    name = file.get("tokenizer.ggml.pre", "gpt-2") if file.architecture == "gpt2" else file.get("tokenizer.ggml.pre")
    if name not in SPLITTING:
        raise ModelError(f"{file.path} splits text by rules named {name!r}, which are not known: {USE_ORIGINAL}")
    return SPLITTING[name]


def _merging(file: GgufFile, ids: dict[str, int], **options: Any) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in file.get("tokenizer.ggml.merges")]
    try:
        return Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(file.path, str(error)) from None


def _byte_level(file: GgufFile, ids: dict[str, int], rules: Splitting) -> Tokenizer:
    tokenizer = _merging(file, ids, ignore_merges=rules.whole_words)
    if file.get("tokenizer.ggml.normalizer.nfc", rules.nfc):
        tokenizer.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Digits(individual_digits=True)] if rules.digits else []
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.patterns))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, ids: dict[str, int], ordinary: dict[str, int], unknown: str) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the piece with the best score. That ranks BPE's merges."""
    scores = file.get("tokenizer.ggml.scores")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ordinary, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ordinary and piece[cut:] in ordinary
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    return _with_spaces(tokenizer, prefix=file.get("tokenizer.ggml.add_space_prefix", True))


def _with_spaces(tokenizer: Tokenizer, *, prefix: bool) -> Tokenizer:
    """Write spaces as SentencePiece does. With `prefix`, one goes before the text."""
    spaces = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces])
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = spaces
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
