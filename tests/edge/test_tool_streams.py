"""Every format of calls, from its template through a stream that is cut at random, and back."""

import json
from functools import cache
from itertools import groupby, pairwise

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from edge_runtime import Client, SchemaError
from edge_runtime.options import Options
from edge_runtime.text import arguments as readers
from edge_runtime.text.answer import AnswerFormat
from edge_runtime.text.formats import FORMATS, call_format
from parts.agents import api_at
from parts.schemas import DIGIT, record
from parts.tool_calls import CALLS, QUESTION, QWEN, TOOLS, answer_tokens, ids, joined, stream, tool, written
from parts.tool_templates import EVERY_FORMAT

every_format = pytest.mark.parametrize("name", EVERY_FORMAT)
STRING = {"type": "string"}
PARAMETERS = {
    "properties": {
        "text": STRING,
        "-n": {"type": "integer"},
        "version": {"$ref": "#/$defs/version"},
        "maybe": {"type": ["string", "null"]},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "edits": {"type": "array"},
        "more": {"type": "object"},
    },
    "$defs": {"version": {"enum": ["3.10", "true"]}},
}
NAMES = ["note", "files.read-all"]
NOTES = [tool(PARAMETERS, name) for name in NAMES]
AWKWARD = [*"\"'\n\t\\{}[],: <é😀", "3.10", "007", "1e3", "null", "true", "\\u00e9", "</parameter>", "call:note{"]


@cache
def random_calls(name):
    family = EVERY_FORMAT[name]
    markup = [token.content for token in family.vocabulary.added_tokens]
    if name != "qwen xml":  # Its inner tags are not tokens, so a value that has a whole call has two readings.
        markup.append(family.words.decode(answer_tokens(family, CALLS[:1]), skip_special_tokens=False))
    text = st.lists(st.sampled_from(AWKWARD) | st.sampled_from(markup) | st.text(max_size=3), max_size=6).map("".join)
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    keys = st.sampled_from(["a", "name", "old-text", "$ref", "1", "é b"])
    leaves = text | numbers | st.booleans() | st.none()
    nested = st.recursive(leaves, lambda each: st.lists(each) | st.dictionaries(keys, each), max_leaves=4)
    values = {
        "text": text,
        "-n": st.integers(),
        "version": st.sampled_from(["3.10", "true"]),
        "maybe": st.none() | text.filter(lambda each: each not in ("null", "None")),
        "ratio": numbers,
        "flag": st.booleans(),
        "edits": st.lists(nested, max_size=3),
        "more": st.dictionaries(keys, nested, max_size=3),
    }
    call = st.tuples(st.sampled_from(NAMES), st.fixed_dictionaries({}, optional=values))
    return st.lists(call, min_size=1, max_size=1 if name == "harmony" else 3)


def cut_at_random(family, tokens, rng):
    """Markers stay the tokens that they are. The tokenizer is made to have a token for each piece of the rest."""
    table = {token.content: token.id for token in family.vocabulary.added_tokens}
    markers = set(table.values())
    cut = []
    for is_marker, run in groupby(tokens, markers.__contains__):
        if is_marker:
            cut += run
            continue
        text = family.words.decode(list(run))
        share = rng.choice([0.02, 0.3, 1])
        for start, end in pairwise([0, *(at for at in range(1, len(text)) if rng.random() < share), len(text)]):
            pieces = list(text[start:end]) if text[start:end] in table else [text[start:end]]
            cut += [table.setdefault(piece, 1000 + len(table)) for piece in pieces]
    words = Tokenizer(models.WordLevel(table, "<|end|>"))
    words.decoder = decoders.Fuse()
    return words, cut


def fragments(pieces):
    """Each call's text so far, by its index. None of them may be valid JSON before its call has come."""
    texts, calls, names = {}, [], {}
    for piece in pieces:
        calls += piece.tool_calls
        if delta := piece.call_delta:
            assert delta.index >= max(texts, default=0)
            assert names.setdefault(delta.index, (delta.id, delta.name)) == (delta.id, delta.name)
            texts[delta.index] = texts.get(delta.index, "") + delta.arguments
            if delta.index >= len(calls):
                with pytest.raises(json.JSONDecodeError):
                    json.loads(texts[delta.index])
    for index, call in enumerate(calls):
        assert index not in texts or (*names[index], texts[index]) == (call.id, call.name, call.arguments)
    return texts


def test_each_format_has_a_template_here():
    found = [call_format(family.vocabulary) for family in EVERY_FORMAT.values()]
    assert all(form in found for form in FORMATS)


@every_format
@settings(max_examples=15, deadline=None)
@given(data=st.data(), rng=st.randoms(use_true_random=True))
def test_random_calls_come_back_from_their_template_however_the_tokens_are_cut(name, data, rng):
    family = EVERY_FORMAT[name]
    calls = data.draw(random_calls(name))
    words, tokens = cut_at_random(family, answer_tokens(family, calls), rng)
    form = AnswerFormat(words, family.vocabulary)
    for streams in (False, True):
        parser = form.parser([], Options(tools=NOTES, stream_calls=streams), is_chat=True)
        pieces = [*(parser.push(token, token in family.vocabulary.end_tokens) for token in tokens), parser.flush()]
        parser.check()
        answer = joined(pieces)
        assert json.dumps(answer.calls, sort_keys=True) == json.dumps(calls, sort_keys=True)
        assert not (answer.text or answer.reasoning or parser.note)
        assert (0 in fragments(pieces)) == streams


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("key", ["text", "maybe", "edits"])
def test_a_long_argument_streams_as_it_is_written_at_a_steady_cost(name, key, monkeypatch):
    family = EVERY_FORMAT[name]
    held = []
    for reader in (readers.JsonReader, readers.TagReader):
        feed = reader.feed
        monkeypatch.setattr(reader, "feed", lambda self, text, f=feed: held.append(len(self._rest)) or f(self, text))
    text = 'no <b>"line"</b>\n' * 8
    calls = [("note", {key: [{"old": text}] if key == "edits" else text})] * (1 if name == "harmony" else 2)
    pieces = stream(family, answer_tokens(family, calls), tools=NOTES, stream_calls=True)
    assert joined(pieces).calls == calls and len(fragments(pieces)) == len(calls)
    assert max(len(piece.call_delta.arguments) for piece in pieces if piece.call_delta) < 20
    assert max(held) < 70


@every_format
def test_a_call_that_is_cut_off_never_looks_whole(name):
    family = EVERY_FORMAT[name]
    *tokens, end = answer_tokens(family, CALLS[:1])
    errors = 0
    for cut in range(0, len(tokens) - (name == "harmony"), 3):
        for ending in ([], [end]):
            parser = family.form.parser([], Options(tools=TOOLS, stream_calls=True), is_chat=True)
            pieces = [*map(parser.push, tokens[:cut]), *(parser.push(each, True) for each in ending), parser.flush()]
            answer = joined(pieces)
            assert not (fragments(pieces) and answer.text)
            if answer.calls:  # Only closing tags were left out.
                assert ending and answer.calls == CALLS[:1]
            elif fragments(pieces) and ending:
                errors += 1
                with pytest.raises(SchemaError, match="'weather' turned out malformed"):
                    parser.check()
            else:
                parser.check()
    assert errors


@every_format
@pytest.mark.parametrize("wrong", ["2,,", "1e999", "twice"])
def test_a_call_that_goes_wrong_ends_the_answer_with_no_last_fragment(name, wrong):
    family = EVERY_FORMAT[name]
    text = family.words.decode(answer_tokens(family, [("weather", {"days": 777, "town": 8})]), False)
    text = text.replace("town", "days") if wrong == "twice" else text.replace("777", wrong)
    parser = family.form.parser([], Options(tools=TOOLS, stream_calls=True), True)
    ends = family.vocabulary.end_tokens
    pieces = [*(parser.push(each, each in ends) for each in ids(family, text) if not parser.stopped), parser.flush()]
    assert fragments(pieces) and not joined(pieces).calls and not joined(pieces).text
    with pytest.raises(SchemaError, match="malformed"):
        parser.check()


def test_a_call_that_may_be_a_rehearsal_or_has_no_name_yet_comes_whole():
    rehearsed = stream(QWEN, f"<think>{written(QWEN)}</think>No", stream_calls=True)
    assert not fragments(rehearsed) and not joined(rehearsed).calls
    late = '<tool_call>{"arguments": {"city": "a"}, "name": "weather"}</tool_call>'
    for answer, count in ((f"<think>{written(QWEN)}<|im_end|>", 2), (late, 1)):
        pieces = stream(QWEN, answer, stream_calls=True)
        assert len(joined(pieces).calls) == count and len(fragments(pieces)) == 1


def test_a_program_that_asks_for_fragments_gets_an_error_where_another_gets_text(scripted):
    tags = [tool(record(tags={"type": "array", "items": DIGIT, "uniqueItems": True}), strict=True)]
    with Client(None, scripted.cloud) as client:
        scripted.script = written(QWEN)
        pieces = list(client.stream([QUESTION], tools=TOOLS, stream_calls=True))
        assert list(fragments(pieces).values()) == [call.arguments for call in pieces[-1].result.tool_calls]
        result = client.chat([QUESTION], tools=TOOLS, stream_calls=True, max_tokens=50)
        assert (result.finish_reason, result.text, result.tool_calls) == ("length", "", [])
        scripted.script = written(QWEN, CALLS[:1]).replace("2", "2,")
        result = client.chat([QUESTION], tools=TOOLS)
        assert result.text == scripted.script and "cannot be read" in result.stats.note
        for tools, script in ((TOOLS, scripted.script), (tags, written(QWEN, [("note", {"tags": [1, 1]})]))):
            scripted.script = script
            pieces = []
            with pytest.raises(SchemaError):
                for piece in client.stream([QUESTION], tools=tools, stream_calls=True):
                    pieces.append(piece)
            assert fragments(pieces) and not any(piece.tool_calls or piece.result for piece in pieces)


def test_serve_streams_fragments_unless_it_is_told_not_to(scripted):
    def sent(**body):
        chunks = create(model="m", messages=[QUESTION], tools=TOOLS, stream=True, extra_body=body)
        return [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]

    create = api_at(scripted.url).chat.completions.create
    scripted.script = written(QWEN, CALLS[:1])
    assert len(parts := sent()) > 10 and sent(stream_calls=False) == ["".join(parts)]
    scripted.script = scripted.script.replace("2", "2,")
    with pytest.raises(openai.APIError, match="malformed") as error:
        sent()
    assert error.value.code == "malformed_tool_call" and not sent(stream_calls=False)
    assert create(model="m", messages=[QUESTION], tools=TOOLS).choices[0].message.content == scripted.script
