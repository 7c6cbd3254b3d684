"""Calls and reasoning, from an answer's tokens."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.utils.chat_parsing import parse_response

from edge_runtime.options import Options
from edge_runtime.text.answer import AnswerFormat, token_bytes
from edge_runtime.text.regions import Delimiter
from parts import tiny
from parts.tool_calls import (
    CALLS,
    IM_END,
    QWEN,
    TOOLS,
    encode,
    every_family,
    history,
    ids,
    joined,
    parse,
    spelled,
    stream,
    written,
)
from parts.tool_templates import FAMILIES, OWN, TAGGED, Family
from sqs_core.errors import InputError, ModelError


@every_family
def test_calls_are_parsed_as_each_ends(family):
    deltas = stream(family, written(family) + "<|im_end|>")
    assert joined(deltas) == SimpleNamespace(text="", reasoning="", calls=CALLS)
    assert len(deltas[-1].tool_calls) <= (family is FAMILIES["deepseek"])  # Its last tag is known by what follows.
    call_ids = {call.id for delta in deltas for call in delta.tool_calls}
    assert len(call_ids) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in call_ids)
    assert parse(family, written(family), parallel_tool_calls=False).calls == CALLS[:1]
    assert parse(family, written(family), tool_choice="none").calls == []


@every_family
def test_a_call_that_is_cut_off_or_wrong_comes_back_whole(family):
    call = written(family, CALLS[:1])
    tokens = ids(family, call)
    for cut in range(len(tokens)):
        text = family.words.decode(tokens[:cut], skip_special_tokens=False)
        assert parse(family, tokens[:cut]) == SimpleNamespace(text=text, reasoning="", calls=[])
    wrong = [call.replace("weather", "rain"), call.replace("2", "2,"), call.replace("2", "1e999")]
    for text in wrong:
        assert parse(family, f"{text} \n") == SimpleNamespace(text=f"{text} \n", reasoning="", calls=[])


@pytest.mark.parametrize(
    ("name", "answer", "text"),
    [
        ("qwen", 'Well.\n\n<tool_call>{"name": "clock"}  </tool_call>\n', "Well."),
        ("qwen", '<tool_call>{</tool_call><tool_call>{"name": "clock"}</tool_call>', "<tool_call>{</tool_call>"),
        ("qwen", '<tool_call>{"name": "clock", "arguments": "{}"}</tool_call>\nDone', "Done"),
        ("llama", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', ""),
        ("mistral", 'Well.[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "123456789"}]', "Well."),
        ("mistral args", "[TOOL_CALLS]clock[CALL_ID]123456789[ARGS]{}", ""),
        ("qwen xml", "Well.\n<function=clock>\n</function>\n</tool_call>", "Well."),
        ("qwen xml", "By <function=a> so:<function=clock></function></tool_call>", "By <function=a> so:"),
        ("smollm2", '<tool_call>[\n{"name": "clock", "arguments": {}}\n]</tool_call>', ""),
    ],
)
def test_other_ways_to_write_a_call(name, answer, text):
    assert parse(FAMILIES[name], answer) == SimpleNamespace(text=text, reasoning="", calls=[("clock", {})])


@pytest.mark.parametrize("name", ["qwen", "qwen xml", "mistral", "mistral args", "own"])
def test_a_call_whose_markers_are_only_spelled_stays_text(name):
    text = written(FAMILIES[name])
    assert parse(FAMILIES[name], spelled(text)) == SimpleNamespace(text=text, reasoning="", calls=[])


@pytest.mark.parametrize("call", ['"args": {"city": "a"}', '"city": "a"', '"arguments": ["a"]'])
def test_arguments_in_a_place_of_their_own_make_no_call_without_them(call):
    text = f'<tool_call>{{"name": "weather", {call}}}</tool_call>'
    assert parse(QWEN, text) == SimpleNamespace(text=text, reasoning="", calls=[])


@every_family
@pytest.mark.parametrize("raw", ["\t", "\n", "\r\n", "\x1b"])
def test_a_raw_control_character_in_a_string_is_kept(family, raw):
    answer = parse(family, written(family, CALLS[:1]).replace("ü", raw))
    assert answer == SimpleNamespace(text="", reasoning="", calls=[("weather", {"city": f"Z{raw}rich", "days": 2})])


def test_json_in_the_midst_of_llamas_words_stays_text():
    text = f"The page says {written(FAMILIES['llama'])}"
    assert parse(FAMILIES["llama"], text) == SimpleNamespace(text=text, reasoning="", calls=[])


@every_family
def test_arguments_may_hold_the_markers(family):
    calls = [("weather", {"city": f'"}}]\\ {written(family)}'.replace("</parameter>", "")})]
    prompt = encode(family, history(calls), tools=TOOLS)
    turn = [index for index, token in enumerate(prompt) if token == IM_END][1:3]
    answer = prompt[turn[0] : turn[1]]
    answer = answer[answer.index(tiny.END + 1) + 1 + len("assistant\n") :]
    assert parse(family, answer).calls == calls


FRAGMENTS = ["<think>", "</think>", "<tool_", "<tool_call>", "[TOOL_CALLS]", *' \na{}"\\<é']


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40, deadline=None)
@given(data=st.data())
def test_the_outcome_is_the_same_wherever_the_stream_is_cut(name, data):
    """The tokenizer is made to have a token for each piece between two cuts."""
    family = FAMILIES[name]
    parts = st.sampled_from([*FRAGMENTS, *sample_calls(name)])
    text = "".join(data.draw(st.lists(parts, min_size=1, max_size=8)))
    markers = [token.content for token in family.vocabulary.added_tokens]
    pieces = []
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text)):
        cuts = set() if part in markers else data.draw(st.sets(st.integers(0, len(part)), max_size=6))
        pieces += [part[start:end] for start, end in pairwise(sorted({0, *cuts, len(part)}))]
    table = {token.content: token.id for token in family.vocabulary.added_tokens}
    table |= {piece: 1000 + index for index, piece in enumerate(set(pieces) - set(markers))}
    words = Tokenizer(models.WordLevel(table, "<|end|>"))
    words.decoder = decoders.Fuse()
    options = {"tools": TOOLS, "split_reasoning": data.draw(st.booleans())}
    parser = AnswerFormat(words, family.vocabulary).parser([], Options(**options), is_chat=True)
    cut = joined([*(parser.push(table[piece]) for piece in pieces), parser.flush()])
    assert cut == parse(family, text, **options)
    if not cut.calls and not options["split_reasoning"]:
        assert cut.text == text


@cache
def sample_calls(name):
    calls = written(FAMILIES[name])
    return [calls, written(FAMILIES[name], CALLS[1:]), calls[: len(calls) // 3]]


@pytest.mark.parametrize(
    "start", ["", "<think>", '<tool_call>{"a": "', "<tool_call>{}", "<tool_call><function=", "<|run|>"]
)
@pytest.mark.parametrize("unit", [" ", "a"])
@pytest.mark.parametrize("name", ["qwen", "qwen xml", "own"])
def test_a_token_costs_no_more_for_coming_late(name, start, unit, monkeypatch):
    searched = []

    class Counting:
        def __init__(self, pattern):
            self.pattern = pattern

        def __getattr__(self, method):
            return lambda text, *a, **k: searched.append(len(text)) or getattr(self.pattern, method)(text, *a, **k)

    def counted(self, field, key, make=Delimiter.__init__):
        make(self, field, key)
        self.pattern = Counting(self.pattern)

    monkeypatch.setattr(Delimiter, "__init__", counted)
    assert parse(replace(FAMILIES[name]), start + unit * 700).text == start + unit * 700
    assert 0 < max(searched) < 600


@pytest.mark.parametrize("name", ["qwen", "hermes, in plain text"])
@pytest.mark.parametrize(
    ("prompt", "answer", "reasoning", "text"),
    [
        ("", "\n<think>\nHm, so\n</think>\n\nYes ", "Hm, so", "Yes "),
        ("<|im_start|>assistant\n<think>\n", "Hm\n</think>\n\nYes", "Hm", "Yes"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "Yes</think>", "", "Yes</think>"),
        ("<think><|im_end|><|im_start|>assistant\n", " Yes", "", " Yes"),
        ("", "Write <think>so</think>", "", "Write <think>so</think>"),
        ("", "<think>Cut </thi", "Cut </thi", ""),
        ("", '<think><tool_call>{"name": "clock"}</tool_call></think>', '<tool_call>{"name": "clock"}</tool_call>', ""),
    ],
)
def test_reasoning_is_split_only_when_asked(name, prompt, answer, reasoning, text):
    family = FAMILIES[name]
    split = parse(family, answer, prompt=prompt, split_reasoning=True)
    assert split == SimpleNamespace(text=text, reasoning=reasoning, calls=[])
    assert parse(family, answer, prompt=prompt) == SimpleNamespace(text=answer, reasoning="", calls=[])


@pytest.mark.parametrize("name", ["qwen", "hermes, in plain text", "qwen xml"])
@pytest.mark.parametrize("prompt", ["<think>\n", ""])
def test_calls_that_end_unclosed_reasoning_are_calls_and_others_are_rehearsals(name, prompt):
    family = FAMILIES[name]
    calls = written(family)
    opening = "" if prompt else "<think>"

    def split(answer, **options):
        return vars(parse(family, opening + answer, prompt=prompt, **{"split_reasoning": True, **options}))

    meant = {"text": "", "reasoning": "Hm.", "calls": CALLS}
    assert split(f"Hm.\n{calls}\n<|im_end|>") == split(f"Hm.{calls}<|im_end|>", stops=["<|im_end|>"]) == meant
    assert split(f"Hm.{calls}<|im_end|>", parallel_tool_calls=False) == meant | {"calls": CALLS[:1]}
    assert split(f"Hm.{calls}<|im_end|>", split_reasoning=False) == meant | {"text": f"{opening}Hm.", "reasoning": ""}
    assert split(f"{calls} No.{calls}<|im_end|>") == meant | {"reasoning": f"{calls} No."}
    assert split(f"{calls}</think>Yes<|im_end|>") == {"text": "Yes", "reasoning": calls, "calls": []}
    assert split(f"{calls[:-14]}</think>Yes<|im_end|>")["text"] == "Yes"
    assert split(calls) == {"text": "", "reasoning": calls, "calls": []}  # The length ended it, and not the model.


@pytest.mark.parametrize("name", ["qwen", "hermes, in plain text"])
@pytest.mark.parametrize("stop", ["Question:", "\n", "<|im_start|>", "<"])
def test_a_stop_string_applies_to_the_answer_alone_where_reasoning_is_split_out(name, stop):
    answer = f"\n<think>A{stop}B</think>\n\nYes {stop}More"
    split = parse(FAMILIES[name], answer, stops=[stop], tools=(), split_reasoning=True)
    assert (split.reasoning, split.text) == (f"A{stop}B".replace("<|im_start|>", ""), "Yes ")
    assert "B" not in parse(FAMILIES[name], answer, stops=[stop]).text


@every_family
def test_a_stop_string_does_not_cut_a_call(family):
    assert parse(family, written(family), stops=["rich"]).calls == CALLS


def test_reasoning_and_text_stream_and_stop_strings_hold():
    deltas = stream(QWEN, "<think>ab</think>cd.e", stops=["."], tools=(), split_reasoning=True)
    shown = [(each.text, each.reasoning) for each in deltas if each.text or each.reasoning or each.tool_calls]
    assert shown == [("", "a"), ("", "b"), ("c", ""), ("d", "")]


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
BY_NAME = {"open_pattern": r"<\|run\|>(?P<name>\w+)", "close": "<|ran|>", "repeats": True, "transform": NAMED}
LISTED = {"open": ["<|run|>", "RUN"], "close_pattern": r"<\|ran\|>|$", "transform_each": True}
LISTED["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}


@pytest.mark.parametrize(
    ("field", "call"),
    [
        (OWN["fields"]["tool_calls"], '<|run|>weather with {"city": "a"}<|ran|>'),
        (
            {**BY_NAME, "content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
            '<|run|>weather{city:«a, b: "c"»,days:2}<|ran|>',
        ),
        (
            {**BY_NAME, "content": "xml-inline", "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"}},
            "<|run|>weather<city>12</><days>3</><|ran|>",
        ),
        ({**BY_NAME, "content": "kv-lines"}, "<|run|>weather\ncity: true\ndays: 3<|ran|>"),
        ({**LISTED, "content": "python-call-list"}, "RUN[weather(city='a', x=[true, None, -1.5]), clock()]"),
        ({**LISTED, "content": "json"}, '<|run|>[{"name": "clock", "arguments": {}}]<|ran|>'),
    ],
)
def test_a_response_template_is_read_as_transformers_reads_it(field, call):
    template = {**OWN, "fields": {**OWN["fields"], "tool_calls": field}}
    family = replace(FAMILIES["own"], changes={"response_template": json.dumps(template)})
    answer = f"Hm.</muse>Well.{call}"
    prompt = "<|im_start|>assistant\n<muse>"
    expected = parse_response(answer, template, prefix=prompt, tools=TOOLS)
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in expected["tool_calls"]]
    ours = parse(family, answer, prompt=prompt, split_reasoning=True)
    assert ours == SimpleNamespace(text=expected["content"], reasoning=expected["reasoning_content"], calls=calls)


def test_a_response_template_may_frame_the_text_and_end_a_call_with_an_end_token():
    fields = {"content": {"open": "FINAL:", "close": "<|im_end|>"}, "tool_calls": {**BY_NAME, "content": "json"}}
    fields["tool_calls"]["close"] = "<|im_end|>"
    family = replace(FAMILIES["own"], changes={"response_template": json.dumps({"fields": fields})})
    assert parse(family, "frame FINAL:Yes<|im_end|>").text == "Yes"
    assert parse(family, "No frame<|im_end|>").text == "No frame"
    assert parse(family, "frame <|run|>clock{}<|im_end|>") == SimpleNamespace(text="", reasoning="", calls=CALLS[1:])


def test_calls_that_cannot_be_read_are_refused_at_the_start():
    with pytest.raises(InputError, match="unknown format"):
        parse(Family("{{ tools }}"), "Hi")
    broken = Family(TAGGED, changes={"response_template": '{"fields": {"tool_calls": {"open_pattern": "("}}}'})
    with pytest.raises(ModelError, match="response_template"):
        parse(broken, "Hi")
    assert parse(broken, "Hi", tools=()).text == "Hi"


def test_the_bytes_of_tokens_join_to_the_text():
    text = " the 語é<|im_end|>\n"
    assert b"".join(token_bytes(QWEN.words, token) for token in ids(QWEN, text)) == text.encode()
    pieces = Tokenizer(models.WordLevel({"▁a": 0, "<0xE8>": 1}, "▁a"))
    pieces.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    assert [token_bytes(pieces, token) for token in range(3)] == [b" a", b"\xe8", b""]
