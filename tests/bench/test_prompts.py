import pytest

from sqs_bench.prompts import BenchPrompt, read_all_prompts, read_prompts
from sqs_core.errors import InputError


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.txt", '{ "prompt": "a" }\n{ "prompt": "b" }', "holds JSON"),
        ("p.txt", '[\n  "a",\n  "b"\n]', "holds JSON"),
        ("p.txt", 'kind,"Prompt"\nchat,a', "header"),
        ("p.CSV", "text\na", "table"),
        ("p.jsonl", '{"prompt": "a", "Raw": true}', "line 1 has the key 'Raw': spell it \"raw\""),
        ("p.jsonl", '{"prompt": "a", "predicton": "b"}', 'spell it "prediction"'),
        ("p.jsonl", '{"prompt": "a", "prediction": ["b"]}', "must be a string"),
        ("p.jsonl", '{"prompt": "a", "json_schema": "object"}', "line 1: json_schema cannot be"),
        ("p.jsonl", '{"prompt": "a", "tools": [{"name": "f"}]}', "line 1: each tool must"),
        ("p.json", '[{"prompt": "a"}, "b"]', "item 2"),
        ("p.jsonl", "[" * 100_000, "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_would_be_misread_is_refused(name, text, cause, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_all_prompts(path)


def test_order_kinds_and_a_count_that_cannot_be_met(tmp_path, capsys):
    (path := tmp_path / "p.json").write_text(
        '[{"prompt": "a", "source": 1},\n {"prompt": "b", "prediction": "B"},\n {"prompt": "c", "kind": "code"}]'
    )
    a, b, c = BenchPrompt("a", "text", False), BenchPrompt("b", "text", False, "B"), BenchPrompt("c", "code", False)
    assert read_all_prompts(path) == [a, b, c]
    assert read_prompts(path, (), None, usual=12) == [a, c, b] and read_prompts(path, ["text"], 1) == [a]
    assert not capsys.readouterr().err
    assert read_prompts(path, (), 50) == [a, c, b]
    assert "50 prompts, and there are only 3" in capsys.readouterr().err
