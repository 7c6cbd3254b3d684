"""Fill in the middle: each family's prompt, and the two routes that an editor calls."""

import json

import pytest

from edge_runtime.options import Options
from edge_runtime.text.infill import Infill
from edge_runtime.text.prompt import PromptEncoder, PromptTooLongError
from parts import tiny, tokenizer_folders
from parts.agents import BEARER, error_of, events_of, responding
from parts.running import fetch
from parts.tool_templates import Family
from parts.words import vocabulary

CODER = Family(
    tiny.TEMPLATE, ordinary=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
)
AROUND = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}
PROMPT = "<|fim_prefix|>def f():\n<|fim_suffix|>\nf()\n<|fim_middle|>"


@pytest.fixture(scope="module")
def coder():
    with responding(CODER) as made:
        yield made


def fill(coder, route="infill", **fields):
    reply = fetch(f"{coder.url}/{route}", (AROUND if route == "infill" else {}) | fields, BEARER)
    assert reply.status == 200, reply.text
    return events_of(reply) if fields.get("stream") else json.loads(reply.text)


def spelt(words, markers, infill, limit=500, **changes):
    words.add_special_tokens(markers)
    tokens = PromptEncoder(words, vocabulary(words, **changes)).encode(infill, Options(), limit)
    return "".join(map(words.id_to_token, tokens))


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (
            "<fim_prefix> <fim_suffix> <fim_middle> <file_sep>",
            "<file_sep>nĊt<file_sep>fileĊ<fim_prefix>a<fim_suffix>z<fim_middle>b",
        ),
        ("<|code_prefix|> <|code_suffix|> <|code_middle|>", "tĊĊ<|code_prefix|>a<|code_suffix|>z<|code_middle|>b"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", "tĊĊ[SUFFIX]z[PREFIX]ab"),
    ],
)
def test_each_family_has_its_own_order(markers, prompt):
    assert spelt(tiny.tokenizer(), markers.split(), Infill("a", "z", "b", (("n", "t"),))) == prompt


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_puts_a_space_before_the_prefix_alone(legacy):
    words, markers = tokenizer_folders.byte_fallback(legacy), ["▁<PRE>", "▁<SUF>", "▁<MID>"]
    assert (
        spelt(words, markers, Infill("time", "time", " the"), start_tokens=(1,)) == "<s>▁<PRE>▁time▁<SUF>time▁<MID>▁the"
    )


def test_a_huge_suffix_is_refused_without_being_read_to_its_end():
    with pytest.raises(PromptTooLongError, match="at least"):
        spelt(tiny.tokenizer(), ["[PREFIX]", "[SUFFIX]"], Infill("a", "z" * 2**20))


def test_both_routes_give_one_prompt_and_end_at_the_next_file(coder):
    coder.script = "    return 1<|file_sep|>other.py"
    whole = fill(coder)
    (choice,) = fill(coder, "v1/completions", prompt=AROUND["input_prefix"], suffix=AROUND["input_suffix"])["choices"]
    *parts, last = fill(coder, stream=True)
    assert coder.prompts[-3:] == [PROMPT] * 3
    assert whole["content"] == choice["text"] == "".join(each["content"] for each in parts) == "    return 1"
    assert (whole["stop_type"], choice["finish_reason"], last["stop"], last["timings"]["prompt_n"]) == (
        "eos",
        "stop",
        True,
        1,
    )


def test_a_marker_in_the_code_stays_text(coder):
    plain, typed = (fill(coder, input_prefix=text)["tokens_evaluated"] for text in ("", "<|fim_suffix|>"))
    assert typed - plain == len("<|fim_suffix|>")


@pytest.mark.parametrize("side", AROUND)
def test_the_code_on_either_side_of_the_cursor_is_a_source_of_hints(coder, side):
    coder.script = "QZXV7028JKWBFGMP4913"  # No character comes twice, so the answer cannot guess itself.
    assert "text" not in fill(coder, user=f"without {side}")["sqs"]["accepted_from"]
    assert fill(coder, user=side, **{side: coder.script})["sqs"]["accepted_from"]["text"] > 0


def test_the_requests_of_llama_vim(coder):
    extra = {"input_extra": [{"filename": "a.py", "text": "A = 1\n" * 9, "time": [1, 2]}], "user": "vim", "id_slot": 0}
    coder.script = "x = 1\n    y = 2\n  z = 3\n"
    warming = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": [], "response_fields": [""]}
    assert fill(coder, **extra, **warming, t_max_prompt_ms=1, t_max_predict_ms=1) == {}
    wanted = {"samplers": ["top_k", "top_p", "infill"], "response_fields": ["content", "timings/cache_n", "none/such"]}
    reply = fill(coder, **extra, **wanted, prompt="    ", n_predict=128, n_indent=4, stop=[], cache_prompt=True)
    start = "<|repo_name|>project\n<|file_sep|>a.py\n" + "A = 1\n" * 9 + "<|file_sep|>file\n"
    assert coder.prompts[-1] == f"{start}{PROMPT}    "
    assert reply == {"content": "x = 1\n    y = 2\n  ", "timings/cache_n": len(CODER.words.encode(start).ids) + 1}


@pytest.mark.parametrize(
    ("fields", "content", "kind"),
    [
        ({"n_predict": 0}, "", "limit"),
        ({"n_predict": 1}, "a", "limit"),
        ({"n_predict": -1, "seed": -1}, "ab\ncd", "eos"),
        ({"stop": ["c"]}, "ab\n", "word"),
        ({"t_max_predict_ms": 1e-6}, "ab\n", "limit"),
    ],
)
def test_each_way_to_stop(coder, fields, content, kind):
    coder.script = "ab\ncd"
    reply = fill(coder, **fields)
    assert (reply["content"], reply["stop_type"]) == (content, kind)


def test_what_cannot_be_filled_is_refused(target):
    assert (
        "no tokens for filling in the middle" in error_of(target.url, "completions", prompt="a", suffix="z")["message"]
    )
    assert error_of(target.url, "completions", prompt=[1], suffix="z")["param"] == "suffix"
    assert "input_suffix is required" in fetch(f"{target.url}/infill", {"input_prefix": "a"}, BEARER).text
