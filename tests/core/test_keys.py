import json
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from edge_runtime import Client, LinkError
from parts import tiny
from parts.peers import Peer
from parts.running import background, cloud_process, fetch, refused, run, succeeded, until
from parts.tables import opening
from sqs_core.errors import InputError
from sqs_core.plumbing.web.access import RefusedError
from sqs_core.plumbing.web.keys import Keys, listed_keys, read_keys
from sqs_core.wire import messages as m

AS_SAVED = [
    "sk-x",
    "  sk-x\t",
    "sk-x  # laptop",
    'sk-x\t#Zoë\'s "laptop"',
    '"sk-x"',
    "'sk-x'",
    '"sk-x" # laptop',
    "SQS_API_KEY=sk-x",
    "SQS_API_KEY = 'sk-x'",
    'export SQS_API_KEY="sk-x"  # laptop',
    "set SQS_API_KEY=sk-x",
    '$env:SQS_API_KEY="sk-x"',
    "OPENAI_API_KEY=sk-x",
    'api_key = "sk-x"',
    "sk-x name=ann",
    'SQS_API_KEY="sk-x"\tname=ann.b@example.com  # laptop',
]
ODD = ["sk#x", "sk-x#", "a=b", "TEAM_A=b", "c2stZQ==", "QUJDRA==", "=", '"sk-x', "sk-x'", "\"sk-x'", '"a"b"', "$2b\\x"]


def written(folder, text, encoding="utf-8"):
    (path := folder / "keys.txt").write_bytes(text.encode(encoding))
    return path


def owner(keys, offered):
    return keys.owner({"Authorization": f"Bearer {offered}"})


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("line", AS_SAVED)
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


def test_names_follow_the_file_and_a_comment_is_no_name(tmp_path):
    keys = Keys(["given"], written(tmp_path, "a name=ann\nb  # name=bob\nc name=ann"))
    assert keys.names == {2: "ann", 4: "ann"}
    written(tmp_path, "c name=cy\nb name=bob")
    keys.reload()
    assert keys.names == {4: "cy", 3: "bob"}


@pytest.mark.parametrize("name", ["", "2", "two words", 'a"b', "zoë", "a" * 65])
def test_a_name_that_would_not_stay_one_plain_word_in_a_log_is_refused(name, tmp_path):
    with pytest.raises(InputError, match="line 1: a key's name must be"):
        read_keys(written(tmp_path, f"hunter2 name={name}"))


def test_a_name_whose_key_was_left_out_does_not_become_a_key(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .* not empty"):
        read_keys(written(tmp_path, "a name=ann\n name=bob"))


@pytest.mark.parametrize("offered", ["", "x", "sk-", "sk-x #", '"sk-x"', "'sk-x'", "SQS_API_KEY=sk-x"])
def test_what_a_client_sends_must_be_the_key_exactly(offered):
    keys = Keys(["first", "sk-x"])
    assert owner(keys, "sk-x") == 2
    with pytest.raises(RefusedError):
        owner(keys, offered)


@pytest.mark.parametrize("word", ['"hunter2"', "'hunter2'", "SQS_API_KEY=hunter2"])
def test_a_flag_or_variable_that_holds_more_than_the_key_is_refused(word):
    with pytest.raises(InputError, match="give the key alone") as caught:
        listed_keys([word])
    assert "hunter" not in str(caught.value)


def test_a_key_keeps_its_number_across_reloads_and_no_other_key_gets_it(tmp_path):
    keys = Keys(["flag"], written(tmp_path, "ann\nbob\nflag\n"))
    written(tmp_path, "cy\nbob\n")
    keys.reload()
    assert [owner(keys, key) for key in ("flag", "bob", "cy")] == sorted(keys) == [1, 3, 4]
    with pytest.raises(RefusedError):
        owner(keys, "ann")
    written(tmp_path, "ann\n")
    keys.reload()
    assert (owner(keys, "ann"), len(keys)) == (2, 2)


@pytest.mark.parametrize(("text", "cause"), [("bob\nhunter2 x\n", "line 2"), ("", "no API key"), (None, "keys.txt")])
def test_a_reload_of_a_broken_file_keeps_the_old_keys_and_logs_why(text, cause, tmp_path, caplog):
    keys = Keys(file=written(tmp_path, "ann\n"))
    if text is None:
        keys.file.unlink()
    else:
        written(tmp_path, text)
    keys.reload()
    assert (owner(keys, "ann"), len(keys)) == (1, 1)
    assert cause in caplog.records[-1].fields["error"] and "hunter" not in caplog.records[-1].fields["error"]


def test_sighup_reloads_the_verifiers_keys_and_a_request_under_way_goes_on(pair, tmp_path):
    path = written(tmp_path, "ann\n")
    with cloud_process(pair.target.folder, "--api-key-file", path) as server, background() as there:
        site = SimpleNamespace(**vars(there), url=server.url, peers=[])
        info = json.loads(fetch(f"{server.url}/v1/info", headers={"Authorization": "Bearer ann"}).text)
        first = opening(tiny.SIZE, 1, target=int(info["target"], 16), mode=m.Mode.ROUNDS)
        site.open = lambda **changes: replace(first, **changes)
        waiting = Peer(site, "ann", [m.SUBPROTOCOL])
        waiting.hold()  # It stays under way until its round comes.
        with Client("", server.url, api_key="ann") as ann, Client("", server.url, api_key="bob") as bob:
            ann.generate("Hi", max_tokens=1)  # Its socket stays open.
            written(tmp_path, "bob\n")
            server.send_signal(signal.SIGHUP)
            until(lambda: "keys reloaded" in "".join(server.log) or server.poll())
            assert bob.generate("Hi", max_tokens=1).stats.tokens == 1
            with pytest.raises(LinkError, match="401"):
                ann.generate("Hi", max_tokens=1)
        waiting.send(m.Alone())
        assert waiting.answer()[-1].finish


@pytest.mark.parametrize(
    "line",
    [
        "hunter2 laptop",
        "Bearer hunter2",
        "“hunter2”",
        '"hunter2 hunter3"',
        '""',
        '"SQS_API_KEY=hunter2"',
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
