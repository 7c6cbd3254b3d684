"""The tiny tokenizer, as the edge's text code takes it."""

from dataclasses import replace

from parts import tiny
from sqs_core.vocabulary import Vocabulary, added_tokens, fingerprint

WORDS = tiny.tokenizer()


def vocabulary(words=WORDS, **changes):
    added = added_tokens(words)
    made = Vocabulary(words.get_vocab_size(), fingerprint(words, {token.id for token in added}), added)
    return replace(made, **changes)
