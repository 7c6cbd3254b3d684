"""A draft with another tokenizer: what it reads, what it proposes, and that the text stays the target's."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client
from edge_runtime.drafting.timing import Timing
from parts import tiny
from parts.running import serving
from parts.tables import TableDraft, converse, made_up_pair, opening
from parts.tokenizer_folders import TEMPLATE, byte_fallback, byte_level, metaspace, texts
from sqs_core.drafting.foreign import ForeignText, ForeignTree
from sqs_core.drafting.model import WholeDraft
from sqs_core.drafting.translation import Translation
from sqs_core.drafting.tree import Tree
from sqs_core.vocabulary import Vocabulary, added_tokens, coverage, spellings

PLAIN = texts.filter(lambda text: text and not set(text) & set("<▁"))
SEEDED = {"seed": 1, "max_tokens": 24, "ignore_eos": True, "temperature": 1}
GREEDY = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}


def vocabulary(words, **fields):
    return Vocabulary(words.get_vocab_size(), "", added_tokens(words), **fields)


def translating(own, theirs):
    return Translation(own, vocabulary(own), theirs, vocabulary(theirs))


def ids(words, text):
    return words.encode(text, add_special_tokens=False).ids


def read(translation, tokens):
    text = ForeignText.read(translation, opening(1000, prompt=tokens), None, 10_000)
    return text.settled + text.tail


def bpe(*merges, specials=()):
    table = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
    made = Tokenizer(models.BPE({word: n for n, word in enumerate(table)}, [tuple(m.split()) for m in merges]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(list(specials))
    return made


def tree_of(translation, table, tokens, for_hints=False):
    theirs = opening(1000, prompt=tokens)
    text = ForeignText.read(translation, theirs, None, 10_000)
    own = Tree(text.opening(theirs), 10_000)
    own.start(own.opening, repeatable=False)
    own.model = TableDraft(table).new_model(0, for_hints)
    return ForeignTree(theirs, own, text)


def proposed(tree, words):
    """The chances of the next token, by its spelling."""
    while tree.root.logits is None:
        tree.expand([tree.root])
        assert not tree.error
    listed = range(len(tree.root.logits)) if tree.root.ids is None else tree.root.ids
    weights = np.exp(tree.root.logits) / np.exp(tree.root.logits).sum()
    return {words.id_to_token(token): weight for token, weight in zip(listed, weights, strict=True) if weight > 1e-3}


def saying(words, chances):
    """A model that follows each last token with the given chances."""

    def logits(text):
        row = np.full(words.get_vocab_size(), -30.0)
        for word, chance in chances.get(words.id_to_token(text[-1]), {}).items():
            row[words.token_to_id(word)] = np.log(chance)
        return row

    return logits


@pytest.mark.parametrize(("words", "prefix"), [(byte_level(), ""), (byte_fallback(legacy=True), " ")])
@given(text=PLAIN)
def test_a_text_is_the_bytes_of_its_tokens(words, prefix, text):
    spelt = spellings(words)
    assert b"".join(spelt[token] for token in ids(words, text)) == (prefix + text).encode()


def test_coverage_is_the_share_of_the_targets_tokens_that_the_draft_has():
    assert coverage(tiny.tokenizer(swap=("a", "b")), tiny.tokenizer()) == 1
    assert 0.5 < coverage(tiny.tokenizer(), byte_fallback()) < coverage(byte_fallback(), tiny.tokenizer())


@pytest.mark.parametrize(
    ("own", "theirs"),
    [(byte_level(add_prefix_space=True), byte_fallback()), (byte_fallback(), byte_level())],
    ids=["byte-level draft", "SentencePiece draft"],
)
def test_the_draft_reads_every_byte_of_the_targets_text(own, theirs):
    translation = translating(own, theirs)
    ours, others = spellings(own), spellings(theirs)

    @given(text=PLAIN)
    def check(text):
        tokens = ids(theirs, text)
        for end in (len(tokens) // 2 + 1, len(tokens)):  # The first may lie inside a character.
            assert b"".join(map(ours.get, read(translation, tokens[:end]))) == b"".join(map(others.get, tokens[:end]))

    check()


@pytest.mark.parametrize("own", [byte_level(), byte_fallback(), metaspace()], ids=["byte-level", "fallback", "unigram"])
def test_it_reads_them_as_its_own_tokenizer_splits_them(own):
    letters = bpe()
    text = " Bread needs the time"
    assert read(translating(own, letters), ids(letters, text)) == ids(own, text)


def test_white_space_at_the_end_is_split_as_before_a_word():
    own = bpe("Ċ Ċ", "Ġ Ġ")
    translation = translating(own, bpe())
    assert read(translation, ids(bpe(), "a\n\n")) == ids(own, "a\n\nb")[:-1] != ids(own, "a\n\n")
    assert read(translation, ids(bpe(), "a  ")) == ids(own, "a   b")[:-2]


def test_control_tokens_match_by_name_or_role_and_typed_ones_stay_text():
    own = bpe(specials=["<think>", "</s>", "<pad>"])
    theirs = bpe(specials=["<|eos|>", "<|eot|>", "<|tool|>", "<think>"])
    ends = {"end_tokens": (256, 257), "chat_template": "{{ m }}<|eot|>"}
    translation = Translation(own, vocabulary(own, end_tokens=(257,)), theirs, vocabulary(theirs, **ends))
    letters = [theirs.token_to_id(letter) for letter in "<|tool|></s>"]
    assert read(translation, [259, 258, *letters[-4:], 256]) == [256, *letters, 257]
    table = saying(own, {"a": {"<think>": 0.1, "</s>": 0.3, "<pad>": 0.6}})
    chances = proposed(tree_of(translation, table, ids(theirs, "a")), theirs)
    assert chances == pytest.approx({"<think>": 0.25, "<|eot|>": 0.75}, 1e-3)


@pytest.mark.parametrize("for_hints", [False, True])
def test_a_token_that_the_target_lacks_is_proposed_piece_by_piece(for_hints):
    own, theirs = bpe("1 9", "1 2"), bpe()
    table = saying(own, {"a": {"19": 0.4, "12": 0.2, "1": 0.2, "b": 0.2}, "1": {".": 1}, "19": {"!": 1}})
    tree = tree_of(translating(own, theirs), table, ids(theirs, "a"), for_hints)
    assert proposed(tree, theirs) == pytest.approx({"1": 0.8, "b": 0.2}, 1e-3)
    tree.commit(ids(theirs, "1"))
    assert proposed(tree, theirs) == pytest.approx({"9": 0.5, "2": 0.25, ".": 0.25}, 1e-3)
    tree.commit(ids(theirs, "9"))
    assert proposed(tree, theirs) == pytest.approx({"!": 1}, 1e-3)


def test_a_letter_is_proposed_as_itself_and_not_as_its_fallback_byte():
    own, theirs = bpe(), byte_fallback()
    tree = tree_of(translating(own, theirs), saying(own, {"a": {"e": 0.5, "Ġ": 0.3, "Z": 0.2}}), ids(theirs, "a"))
    assert proposed(tree, theirs).keys() == {"e", "▁", "<0x5A>"}


def test_the_work_for_each_token_does_not_grow_with_the_text(monkeypatch):
    own, theirs = bpe("a a", "aa aa"), bpe()  # One endless word.
    translation = translating(own, theirs)
    tree = tree_of(translation, saying(own, {}), ids(theirs, "a"))
    tails = []
    extend = translation.extend
    monkeypatch.setattr(translation, "extend", lambda tail, token: tails.append(len(tail)) or extend(tail, token))
    for _ in range(300):
        tree.expand([tree.root, tree.root.child(5)])
        tree.commit(ids(theirs, "a"))
    assert len(tails) == 600 and max(tails) == 4
    assert tree._own.model.rows <= 601 and tree.size < 40 and len(tree._places) < 4


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("scheme", ["coupled", "c-sqs"])
def test_shuffled_ids_cost_no_acceptance(scheme, masks):
    size = 12
    order = np.random.default_rng(0).permutation(size)  # Each own id's id in the target.
    own, theirs = (
        Tokenizer(models.BPE({chr(97 + letter): int(token) for letter, token in enumerate(table)}, []))
        for table in (range(size), order)
    )
    draft, target = made_up_pair(size, 0.7)
    settings = {"scheme": scheme, "repeatable": scheme == "c-sqs", "prompt": (3, 1, 4, 1, 5, 9)}
    same = converse(TableDraft(draft, masks=masks), target, size, 100, **settings)
    moved = TableDraft(lambda text: draft(order[text].tolist())[order], masks=masks)
    foreign = converse(moved, target, size, 100, translation=translating(own, theirs), **settings)
    assert foreign.tokens == same.tokens
    assert foreign.stats.accepted >= 0.97 * same.stats.accepted > 40


@pytest.mark.parametrize("context", [10_000, 40])
def test_seeded_rounds_give_one_text_at_any_pace_even_past_the_drafts_context(context):
    own = Tokenizer(models.BPE({"ba": 0, "b": 1, "a": 2, "bab": 3}, [("b", "a"), ("ba", "b")]))
    theirs = Tokenizer(models.BPE({"a": 0, "b": 1, "aa": 2, "aaa": 3}, [("a", "a"), ("aa", "a")]))
    draft, target = made_up_pair(4, 0.5)
    settings = {"scheme": "c-sqs", "repeatable": True, "translation": translating(own, theirs)}
    outcomes = [
        converse(TableDraft(draft, context), target, 4, 38, timing=Timing(step=step, round_trip=0.1), **settings)
        for step in (0.001, 0.5)
    ]
    assert outcomes[0].tokens == outcomes[1].tokens and outcomes[0].steps > outcomes[1].steps
    assert ("passed the draft's context" in outcomes[0].stats.note) == (context == 40)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A chat model with SentencePiece tokens, and a template of its own."""
    words = byte_fallback()
    words.add_special_tokens(["<|oven|>"])
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    folder = tmp_path_factory.mktemp("foreign") / "pieces"
    size = words.get_vocab_size()
    source = tiny.checkpoint(folder, words=words, vocab_size=size, ends=2, template=refusing + TEMPLATE, seed=4)
    return SimpleNamespace(words=words, source=source, bundle=tiny.bundle(source))


@pytest.mark.parametrize("draft_is", ["byte-level", "SentencePiece"])
def test_every_scheme_gives_the_targets_text(pair, pieces, draft_is):
    byte_pairs = SimpleNamespace(words=tiny.tokenizer(), source=pair.source, bundle=pair.target)
    draft, target = (byte_pairs, pieces) if draft_is == "byte-level" else (pieces, byte_pairs)
    prompt = ids(target.words, "Bread needs 时间")
    expected = tiny.greedy(target.source, prompt, 24, eos_token_id=None)
    with serving(OnnxBackend(target.bundle, threads=1)) as url, Client(draft.bundle.folder, url, threads=1) as client:
        for scheme in ("auto", "coupled", "c-sqs", "k-sqs", "qs"):
            result = client.generate(prompt, scheme=scheme, **GREEDY)
            assert result.token_ids == expected and "failed" not in result.stats.note
            assert result.stats.drafted or "sqs" not in scheme
        settings = {**SEEDED, "repetition_penalty": 1.2}
        assert len({client.generate("Hi", scheme=name, **settings).text for name in ("cloud", "coupled")}) == 1
        assert len({client.generate("Hi", scheme="c-sqs", **settings).text for _ in range(2)}) == 1
        result = client.generate("Hi", scheme="qs", seed=1, max_tokens=30, json_schema={"enum": ["fresh bread"]})
        assert result.text.strip() == '"fresh bread"' and result.stats.accepted


def test_the_draft_reads_a_chat_in_its_own_template(pieces, cloud, monkeypatch):
    fed = []
    run = WholeDraft.run
    monkeypatch.setattr(WholeDraft, "run", lambda self, tokens, *rest: fed.extend(tokens) or run(self, tokens, *rest))

    def seen(prompt, **options):
        fed.clear()
        client.generate(prompt, scheme="qs", max_tokens=2, cache_scope=str(prompt) + str(options), **options)
        return b"".join(map(spellings(pieces.words).get, fed)).decode(errors="replace")

    with Client(pieces.bundle.folder, cloud, threads=1) as client:
        assert seen("Bread?").startswith("<|oven|>user: Bread?\n<|oven|>assistant:")
        assert seen("Bread?", raw=True).startswith("<s> Bread?")
        assert seen(ids(tiny.tokenizer(), "Bread?")).startswith("<s>Bread?")
        assert seen([{"role": "system", "content": "Bake."}]).startswith("<s><|im_start|>system\nBake.")


def test_the_draft_carries_on_alone_until_its_own_context_is_full(pieces, slow):
    with serving(slow) as url:
        client = Client(pieces.bundle.folder, url, threads=1, context=60, patience=0.1)
        client.generate("Hi", scheme="cloud", max_tokens=1)
    with client:
        result = client.generate("DEF" * 10, raw=True, fallback="local", **SEEDED | {"max_tokens": 45})
    assert result.stats.local_from == 0 and result.finish_reason == "length"
    assert 10 < len(result.token_ids) < 45 and max(result.token_ids) < tiny.SIZE
