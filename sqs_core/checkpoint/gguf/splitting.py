"""How byte-level BPE splits a text into words before it merges their bytes. A GGUF file holds only a name for that."""

from typing import NamedTuple

from sqs_core.checkpoint.tokenizer import QWEN2_WORDS


class Splitting(NamedTuple):
    patterns: tuple[str, ...] = ()  # Each splits what the one before left. With none, GPT-2's applies.
    digits: bool = False  # Each digit is split off first.
    nfc: bool = False
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    starts: bool = False  # The default of add_bos_token.


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"


def _cased_words(suffix: str, number: str, after_signs: str = r"[\r\n/]*", but: str = "") -> str:
    """Words that also end where a capital follows a small letter."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{word}{suffix}" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+" + after_signs, _SPACES])


_LLAMA3 = (QWEN2_WORDS.replace(r"|\p{N}|", f"|{_THREE_DIGITS}|"),)
_QWEN35 = (QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),)
_GPT4O = (_cased_words(_SUFFIX, _THREE_DIGITS),)
_KIMI = (r"\p{Han}+|" + _cased_words(_SUFFIX, _THREE_DIGITS, r"[\r\n]*", r"&&[^\p{Han}]"),)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana.
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NAMES = {
    "gpt-2 phi-2 mpt olmo jais gigachat mellum exaone4 trillion a.x-4.0 granite-docling": Splitting(),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(digits=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(_LLAMA3, whole_words=True, starts=True),
    "smaug-bpe glm4 glm5": Splitting(_LLAMA3, whole_words=True),  # SmolLM3's is the first.
    "dbrx chatglm-bpe": Splitting(_LLAMA3),  # Phi-4's is the first.
    "qwen2 deepseek-r1-qwen": Splitting((QWEN2_WORDS,), nfc=True),
    "stablelm2 hunyuan solar-open megrez kormo grok-2 bailingmoe bailingmoe2": Splitting((QWEN2_WORDS,)),
    "qwen35": Splitting(_QWEN35, nfc=True),
    "seed-coder": Splitting((QWEN2_WORDS.replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+"),)),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting(_GPT4O),  # With gpt-oss and Phi-4-mini.
    "tekken pixtral": Splitting((_cased_words("", r"\p{N}"),), whole_words=True, starts=True),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitting(_DEEPSEEK3),
    "kimi-k2": Splitting(_KIMI),
}
SPLITTING = {name: rules for names, rules in _NAMES.items() for name in names.split()}
