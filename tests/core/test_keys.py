import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parts.running import cloud_process, refused, run, succeeded
from sqs_core.errors import InputError
from sqs_core.plumbing.web.access import RefusedError
from sqs_core.plumbing.web.keys import Keys, read_keys

WRAPPED = [
    "sk-x",
    "  sk-x\t",
    "sk-x  # laptop",
    'sk-x\t#Zoë\'s "laptop"',
    '"sk-x"',
    "'sk-x'",
    '"sk-x" # laptop',
    "SQS_API_KEY=sk-x",
    "SQS_API_KEY = 'sk-x'",
    '"SQS_API_KEY=sk-x"',
    'export SQS_API_KEY="sk-x"  # laptop',
    "set SQS_API_KEY=sk-x",
    '$env:SQS_API_KEY="sk-x"',
    "OPENAI_API_KEY=sk-x",
    'api_key = "sk-x"',
]
ODD = ["sk#x", "sk-x#", "a=b", "TEAM_A=b", "c2stZQ==", "QUJDRA==", "=", '"sk-x', "sk-x'", "\"sk-x'", '"a"b"', "$2b\\x"]


def written(folder, text, encoding="utf-8"):
    (path := folder / "keys.txt").write_bytes(text.encode(encoding))
    return path


def owner(keys, offered):
    return Keys(keys).owner({"Authorization": f"Bearer {offered}"})


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("line", WRAPPED)
def test_a_key_is_read_however_it_was_typed(line, encoding, end, tmp_path):
    assert read_keys(written(tmp_path, line, encoding)) == ["sk-x"]
    text = end.join(["# edges", "first", "", line, "last==", ""])
    assert read_keys(written(tmp_path, text, encoding)) == ["first", "sk-x", "last=="]


@pytest.mark.parametrize("key", ODD)
def test_a_key_keeps_its_own_punctuation(key, tmp_path):
    assert read_keys(written(tmp_path, f"{key}\n{key} # laptop\n")) == [key, key]


@pytest.mark.parametrize("key", ["sk#x", "#x", "a=b", "c2stZQ==", "$2b"])
def test_a_variable_holds_such_a_key_too(key, tmp_path):
    assert read_keys(written(tmp_path, f"SQS_API_KEY='{key}'")) == [key]


@given(st.lists(st.sampled_from(["SQS_API_KEY=", '"', "'", "=", "#", "k"]), max_size=3), st.sampled_from("\"'=#k"))
def test_a_client_that_sends_a_whole_line_is_the_same_owner(tmp_path_factory, before, after):
    line = "".join(before).lstrip("#") + "sk-x" + after
    keys = read_keys(written(tmp_path_factory.mktemp("keys"), f"first\n{line}\n"))
    assert owner(keys, line) == owner(keys, keys[1]) == owner(["first", line], keys[1]) == 2


@pytest.mark.parametrize("offered", ["", '""', "SQS_API_KEY=", "x", "sk-", "sk=x #", "other=sk=x"])
def test_no_part_of_a_key_is_a_key(offered):
    with pytest.raises(RefusedError):
        owner(["sk=x", "''"], offered)


@pytest.mark.parametrize(
    "line",
    [
        "hunter2 laptop",
        "Bearer hunter2",
        "“hunter2”",
        '"hunter2 hunter3"',
        '""',
        "SQS_API_KEY=",
        "SQS_API_KEY= # hunter2",
        "SQS_API_KEY: hunter2",
        'SQS_API_KEY="$hunter2"',
        "SQS_CLOUD=http://hunter2",
        "PORT=hunter2",
        "OPENAI_API_KEY=hunter2",
    ],
)
def test_a_line_that_is_no_key_is_named_and_not_quoted(line, tmp_path):
    path = written(tmp_path, f"# edges\r\nSQS_API_KEY=first\r\n\r\n{line}\r\n")
    with pytest.raises(InputError, match=re.escape(f"{path}, line 4: ")) as caught:
        read_keys(path)
    assert "hunter" not in str(caught.value)


def test_a_file_of_comments_holds_no_key(tmp_path):
    with pytest.raises(InputError, match="holds no API key"):
        read_keys(written(tmp_path, "# edges\n\n  # sk-x\n"))


def test_every_command_reads_key_files_alike(pair, tmp_path):
    edge = "--draft", pair.draft, "--cloud"
    with cloud_process(pair.target.folder, "--api-key-file", written(tmp_path, "sk-x  # laptop\n")) as server:
        path = written(tmp_path, 'export SQS_API_KEY="sk-x"\r\n', "utf-8-sig")
        succeeded(run("sqs-edge", "generate", "Hi", "--max-tokens=2", *edge, server.url, "--api-key-file", path))
        written(tmp_path, "# edges\nsk-x laptop\n")
        for command in (
            ("sqs-cloud", pair.target.folder, "--port=0"),
            ("sqs-edge", "generate", "Hi", *edge, server.url),
            ("sqs-edge", "serve", "--port=0", *edge, server.url),
        ):
            refused(run(*command, "--api-key-file", path), f"{path}, line 2")
