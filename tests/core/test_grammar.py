import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from parts import tiny
from sqs_core.errors import InputError
from sqs_core.grammar import Grammars, allowed_ids, apply_mask, only_token
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.messages import MAX_GRAMMAR

TOKENIZER = tiny.tokenizer()
ENDS = tiny.END, tiny.END + 2
GRAMMARS = Grammars(TOKENIZER.to_str(), Vocabulary(tiny.SIZE, "", end_tokens=ENDS))


def ids(text):
    return TOKENIZER.encode(text).ids


def allowed(matcher, path=()):
    return allowed_ids(matcher.mask(path)).tolist()


def test_every_end_token_is_allowed_where_the_grammar_is_satisfied_and_only_there():
    matcher = GRAMMARS.compile("start: /a+b?/")
    assert allowed(matcher) == ids("a")
    assert allowed(matcher, ids("aa")) == [*ids("ab"), *ENDS]
    assert allowed(matcher, ids("ab")) == allowed(matcher, [*ids("a"), ENDS[1]]) == [*ENDS]
    assert matcher.mask(ids("b")) is matcher.mask(ENDS[:1]) is matcher.mask([2**19]) is None


def test_forced_text_is_spelt_as_the_tokenizer_spells_it():
    matcher = GRAMMARS.compile('start: /[01]/ "DEF the." /[01]/')
    path = ids("0") + ids("DEF the.")
    assert [only_token(matcher.mask(path[:length])) for length in range(5)] == [None, *ids("DEF the."), None]
    assert matcher.mask(ids("0") + ids("D")) is None


def test_forced_text_that_looks_like_an_end_token_stays_text():
    matcher = GRAMMARS.compile('start: "a<|end|>b"')
    while (options := allowed(matcher)) != [*ENDS]:
        matcher.commit(options[:1])
    assert TOKENIZER.decode(matcher.tokens) == "a<|end|>b"


@pytest.mark.parametrize("size", [tiny.END + 1, tiny.SIZE + 70])
def test_a_mask_has_the_models_width_and_allows_no_padding(size):
    grammars = Grammars(TOKENIZER.to_str(), Vocabulary(size, "", end_tokens=ENDS[:1]))
    mask = grammars.compile("start: /(.|\\n)*/ | <|im_start|>").mask()
    assert len(mask) == -(-size // 32) and allowed_ids(mask)[-1] == min(size - 1, tiny.END + 1)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: (x | y)+ "."\nx: "a" /[0-9]{1,2}/ "DEF"\ny: "b" /[0-9]{1,2}/ " the"',
        "start: %json " + json.dumps({"type": "array", "items": {"enum": ["DE", "DEF the", 12]}, "minItems": 9}),
    ],
)
def test_a_mask_depends_on_the_text_alone_whatever_was_guessed_before(grammar):
    """With llguidance's own rollback, the first grammar fails this."""
    tokenizer = LLTokenizer(TOKENIZER.to_str(), eos_token=list(ENDS))
    generator = random.Random(0)
    for _ in range(8):
        matcher = GRAMMARS.compile(grammar)
        for _ in range(12):
            paths = [[]]
            for _ in range(8):
                path = generator.choice(paths)
                fresh = LLMatcher(tokenizer, grammar)
                fresh.consume_tokens(matcher.tokens + path)
                assert matcher.mask(path).tobytes() == fresh.compute_bitmask()[: 4 * 9]
                if (token := generator.choice(allowed(matcher, path))) not in ENDS:
                    paths.append([*path, token])
            matcher.commit(generator.choice(paths))


@pytest.mark.parametrize("tokens", [ids("ac"), ids("a<|end|>"), ids("ab<|end|>a"), [2**19]])
def test_a_forbidden_text_is_not_committed(tokens):
    matcher = GRAMMARS.compile("start: /a[b0]+/")
    with pytest.raises(InputError, match="grammar"):
        matcher.commit(tokens)
    assert matcher.tokens == [] and allowed(matcher) == ids("a")


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("start: other", 'invalid: unknown name: "other"$'),
        ('start: %json {"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("start: %json false", "Unsatisfiable"),
        ("start: A\nA: /a/ & /b/", "leads nowhere"),
        ('start: "\ud800"', "not valid Unicode"),
        pytest.param('start: "' + "é" * (MAX_GRAMMAR // 2) + '"', "over the limit", id="long"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, words):
    with pytest.raises(InputError, match=words):
        GRAMMARS.compile(grammar)


def test_a_mask_applies_to_all_logits_or_to_a_shortlist():
    mask = np.array([0b101, -(2**31)], np.int32)
    masked = apply_mask(np.ones(70, np.float32), mask)
    assert np.flatnonzero(masked == 1).tolist() == [0, 2, 63] and masked.dtype == np.float32
    assert apply_mask(np.ones(4), mask, np.array([63, 1, 99, 0])).tolist() == [1, -np.inf, -np.inf, 1]
