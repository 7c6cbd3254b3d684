"""Tokens to text, as it streams."""

import cProfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from edge_runtime.text.answer import AnswerParser
from edge_runtime.text.output import MAX_PENDING, Detokenizer
from edge_runtime.text.prompt import PromptEncoder
from parts import tiny, tokenizer_folders
from parts.tokenizer_folders import texts
from parts.words import WORDS, vocabulary

IM_END = tiny.END + 2


def pieces(tokens, stops=(), words=WORDS, prompt=()):
    parser = AnswerParser(Detokenizer(words, vocabulary(words), prompt, stops))
    shown = [parser.push(token).text for token in tokens if not parser.stopped]
    return [*shown, parser.flush().text]


@settings(max_examples=25)
@given(prompt=texts, answer=texts)
def test_streamed_text_joins_to_the_judges_decode(kind, prompt, answer):
    context, tokens = (kind.judge.encode(text, add_special_tokens=False).ids for text in (prompt + " the", answer))
    decode = kind.printing.decode
    assert "".join(pieces(tokens, words=kind.words)) == decode(tokens)
    assert decode(context) + "".join(pieces(tokens, words=kind.words, prompt=context)) == decode(context + tokens)


@settings(max_examples=40)
@given(data=st.data())
def test_random_ids_stream_as_the_judges_decode(kind, data):
    tokens = data.draw(st.lists(st.integers(0, kind.words.get_vocab_size() - 1), max_size=MAX_PENDING))
    assert "".join(pieces(tokens, words=kind.words)) == kind.printing.decode(tokens)


def test_characters_split_across_tokens_join_up_at_every_cap():
    tokens = WORDS.encode(" the 🦜 日本語 é 👩‍👩‍👧 done").ids
    for cap in range(len(tokens) + 1):
        shown = pieces(tokens[:cap], prompt=WORDS.encode("言").ids)
        assert "".join(shown) == WORDS.decode(tokens[:cap])
        assert "\ufffd" not in "".join(shown[:-1])


def test_tokens_that_all_end_inside_a_character_stream_whole():
    first, second, third = (WORDS.id_to_token(token) for token in WORDS.encode("日").ids)
    words = Tokenizer(models.BPE({first: 0, second + third + first: 1, second + third: 2}, []))
    words.decoder = decoders.ByteLevel()
    shown = pieces([0, *[1] * 200, 2], words=words)
    assert "".join(shown) == "日" * 201
    assert max(map(len, shown)) <= MAX_PENDING + 3


@pytest.mark.parametrize(
    ("words", "spelling"),
    [
        (WORDS, "ÿ"),
        (WORDS, "æ"),
        (tokenizer_folders.byte_fallback(), "<0xFF>"),
        (tokenizer_folders.byte_fallback(), "<0xE6>"),
        (Tokenizer(models.WordLevel({"\ufffd": 0})), "\ufffd"),
    ],
)
def test_endless_replacement_characters_stream_in_linear_work(words, spelling, monkeypatch):
    decoded = []

    class CountingStream:
        """A step decodes all that the stream holds."""

        def __init__(self, **options):
            self.stream = decoders.DecodeStream(**options)
            self.held = 0

        def step(self, tokenizer, tokens):
            self.held += len(tokens)
            decoded.append(self.held)
            return self.stream.step(tokenizer, tokens)

    def counting_decode(self, tokens, decode=Detokenizer._decode):
        decoded.append(len(tokens))
        return decode(self, tokens)

    monkeypatch.setattr("edge_runtime.text.output.DecodeStream", CountingStream)
    monkeypatch.setattr(Detokenizer, "_decode", counting_decode)
    tokens = [words.token_to_id(spelling)] * 5000
    shown = pieces(tokens, words=words)
    assert "".join(shown) == words.decode(tokens)
    assert max(piece.count("\ufffd") for piece in shown) <= MAX_PENDING + 3
    assert len(tokens) < sum(decoded) < 2 * MAX_PENDING * len(tokens)


def test_a_raw_completion_keeps_its_first_space_and_a_chat_answer_does_not():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert "".join(pieces([1, 2, *[0] * 30], words=words, prompt=[0])) == " twos" + " one" * 30
    assert "".join(pieces([1, 2, 0], words=words)) == PreTrainedTokenizerFast(tokenizer_object=words).decode([1, 2, 0])
    assert "".join(pieces([1], words=words)) == "two"
    words.add_special_tokens(["<pad>"])
    assert "".join(pieces([1], words=words, prompt=[0, *[3] * 20])) == " two"


def test_half_a_character_of_the_prompt_takes_nothing_from_the_answer():
    words = tokenizer_folders.byte_fallback()
    prompt = words.encode("Bread 語").ids[:-1]
    assert "".join(pieces(words.encode(" the").ids, words=words, prompt=prompt)) == " the"


def test_runs_of_fallback_bytes_are_not_spoilt():
    words = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    words.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    text = "日本語🦜\n\n" * 5
    assert "".join(pieces(list(text.encode()), words=words, prompt=list("言葉".encode()))) == text


def test_no_part_of_a_stop_string_is_shown():
    assert [WORDS.id_to_token(token) for token in WORDS.encode("DEFGHIJ").ids] == ["DEF", "G", "HI", "J"]
    assert pieces(WORDS.encode("aDEFGHIJk").ids, ["DEFGHIJ"]) == ["a", "", "", "", "", ""]
    assert pieces(WORDS.encode("DEFGx").ids, ["DEFGHIJ"]) == ["", "", "DEFGx", ""]
    assert pieces(WORDS.encode("DEFG").ids, ["DEFGHIJ"]) == ["", "", "DEFG"]
    assert pieces(WORDS.encode("aDEF").ids, ["F", "E"]) == ["a", "D", ""]


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|im_end|>", "a.", 3),
        (".<|im_end|>", "a", 3),
        ("<|im_end|>\n<|im_start|>", "a.", 5),
        ("<|im_end|>x", "a.\nb", 6),
        ("end", "a.\nb", 6),
    ],
)
def test_a_stop_string_may_name_special_tokens(stop, text, count):
    shown = pieces(WORDS.encode("a.<|im_end|>\n<|im_start|>b").ids, [stop])
    assert ("".join(shown), len(shown) - 1) == (text, count)


def test_a_stop_string_that_names_a_special_token_matches_its_spelling_too():
    tokens = PromptEncoder(WORDS, vocabulary()).encode_text("a<|im_end|>b")
    assert IM_END not in tokens
    assert "".join(pieces(tokens, ["<|im_end|>"])) == "a"


def test_a_stop_string_in_fallback_bytes_stops_at_its_last_token():
    words = tokenizer_folders.byte_fallback()
    tokens = words.encode("Bread 語語 time").ids
    shown = pieces(tokens, ["語"], words)
    assert "".join(shown) == "Bread "
    assert words.decode(tokens[: len(shown) - 1]) == "Bread 語"


def test_a_hidden_token_is_not_printed_but_may_complete_a_stop_string():
    parser = AnswerParser(Detokenizer(WORDS, vocabulary(), (), [".<|im_end|>"]))
    letter, dot = WORDS.encode("a.").ids
    deltas = [parser.push(letter, hidden=True), parser.push(dot), parser.push(IM_END, hidden=True), parser.flush()]
    assert not any(delta.text for delta in deltas) and parser.stopped


def test_each_special_token_in_a_stop_string_adds_only_a_little_work():
    names = [f"<|s{number}|>" for number in range(17)]
    words = tiny.tokenizer([*tiny.SPECIALS, *names])

    def calls_made(count):
        """The stop string comes half as tokens, and half spelt out."""
        spelt = [tiny.tokenizer([]).encode(name).ids for name in names]
        stop = [token for at in range(count) for token in (spelt[at] if at % 2 else [words.token_to_id(names[at])])]
        with cProfile.Profile() as profile:
            shown = pieces([*words.encode("a").ids, *stop, *words.encode("b").ids], ["".join(names[:count])], words)
        assert "".join(shown) == "a"
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_made(17) < 8 * calls_made(8)  # A variant for each way to spell it would make that 512.


@pytest.mark.parametrize(
    "markers",
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel|>", "<|message|>"),
    ],
)
def test_reasoning_markers_that_are_special_tokens_are_kept(markers):
    words = tiny.tokenizer([*tiny.SPECIALS, *markers])
    text = "{}Hm.{}Yes".format(*markers)
    assert "".join(pieces(words.encode(text + "<|im_end|>").ids, words=words)) == text
    assert "".join(pieces(words.encode(text).ids, [markers[1]], words)) == markers[0] + "Hm."
