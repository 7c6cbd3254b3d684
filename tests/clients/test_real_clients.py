"""Real agents and SDKs against `serve`, with the settings in docs/agents.md. Run by `make test-clients`.

Each file holds a random word, which the scripted target can learn only from the result of a call.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from parts.agents import KEYS, QWEN, Responder, edge, tool_call
from parts.running import PATIENCE, ROOT, serving, until

CLIENTS = Path(os.environ.get("SQS_TEST_CLIENTS", "")).resolve()
HERE = Path(__file__).parent
TASK = "Read the notes, and tell me their words."
# As strict as Qwen3.5's template. A server that moves a later system message to the top loses its cache.
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('system must come first') }}{% endfor %}"
)

pytestmark = pytest.mark.skipif("SQS_TEST_CLIENTS" not in os.environ, reason="run `make test-clients`")


@pytest.fixture(scope="module")
def ends():
    target = Responder(lambda _: "Hello.", replace(QWEN, template=ONE_SYSTEM + QWEN.template))
    with serving(target) as cloud, edge("--cloud", cloud, "--serve-key", KEYS[0], "--log-json") as child:
        until(lambda: "To chat" in "".join(child.log))  # From here on, every line is JSON.
        yield SimpleNamespace(target=target, url=child.url, log=child.log)


@pytest.fixture
def agent(ends, tmp_path):
    """Runs a client until the target has made `calls`, one a turn, and has answered. Returns the log of the turns."""

    def run(command, calls, **settings):
        def respond(prompt):
            if "<|im_start|>system\n[{" not in prompt:  # With no tools, it wants a title or the like.
                return "Notes"
            thought = "<think>\n" * (not prompt.endswith("<think>\n")) + "Hm.\n</think>\n\n"
            if due := calls[prompt.count("<|im_start|>tool\n") :]:
                return f"{thought}Reading.\n{due[0]}"
            return f"{thought}They say {' '.join(dict.fromkeys(re.findall('word[0-9a-f]{8}', prompt)))}."

        notes = [tmp_path / "work" / name for name in re.findall(r"note\d+\.txt", "".join(calls))]
        for note in notes:
            note.write_text(f"word{secrets.token_hex(4)}")
        ends.target.respond = respond
        ends.target.prompts.clear()
        ends.log.clear()
        with socket.socket() as deaf:  # As a proxy it refuses whatever a client would still send elsewhere.
            deaf.bind(("127.0.0.1", 0))
            proxy = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{deaf.getsockname()[1]}")
            path = os.pathsep.join([str(CLIENTS / "bin"), str(CLIENTS / "node_modules/.bin"), os.environ["PATH"]])
            env = {"HOME": str(tmp_path), "PATH": path, "NO_PROXY": "127.0.0.1", "DO_NOT_TRACK": "1", **proxy}
            quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 2 * PATIENCE}
            done = subprocess.run([*command, TASK], env=env | settings, cwd=tmp_path / "work", **quiet)
        words = " ".join(note.read_text() for note in notes)
        assert done.returncode == 0 and f"They say {words}." in done.stdout, (done.stdout, done.stderr, ends.log)
        until(lambda: sum('"finish"' in line for line in ends.log) >= len(ends.target.prompts))
        lines = [json.loads(line) for line in ends.log]
        lines = [line for line in lines if line.get("param") != "thread"]  # The anthropic package goes on without.
        assert {line["status"] for line in lines} == {200}, lines
        turns = [line for line in lines if line.get("finish") == "tool_calls"]
        turns.append(max(lines, key=lambda line: line.get("prompt_tokens", 0)))
        assert len(turns) == len(calls) + 1
        for before, turn in pairwise(turns):
            new = turn["prompt_tokens"] - before["prompt_tokens"]
            assert turn["prompt_tokens"] - turn["cached_tokens"] <= 1.05 * new, turns
        print([(turn["prompt_tokens"], turn["cached_tokens"]) for turn in turns])
        return turns

    (tmp_path / "work").mkdir()
    return run


def notes(count):
    return [f"note{number}.txt" for number in range(count)]


def test_codex(ends, agent, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(f"""
        model = "local"
        model_provider = "sqs"
        model_providers.sqs = {{ name = "sqs", base_url = "{ends.url}/v1", env_key = "SQS_SERVE_KEY" }}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false  # It would fetch their catalogue.
    """)
    calls = [tool_call("get_goal"), *(tool_call("exec_command", cmd=f"cat {name}") for name in notes(8))]
    turns = agent(["codex", "exec", "--skip-git-repo-check"], calls, SQS_SERVE_KEY=KEYS[0])
    assert turns[0]["left_out"] == "web_search"
    assert '<|im_start|>tool\n{"goal":null' in ends.target.prompts[-1]  # It is in a namespace, and Codex found it.


def test_claude_code(ends, agent, tmp_path):
    calls = [tool_call("Read", file_path=str(tmp_path / "work" / name)) for name in notes(7)]
    calls[3:3] = [tool_call("ToolSearch", query="select:CronList"), tool_call("CronList")]  # A deferred tool.
    settings = {"ANTHROPIC_BASE_URL": ends.url, "ANTHROPIC_API_KEY": KEYS[0], "ANTHROPIC_MODEL": "local"}
    agent(["claude", "-p"], calls, **settings, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")
    assert '<function>{"name": "CronList"' in ends.target.prompts[-1]
    assert "tool\nError: " not in ends.target.prompts[-1]


def test_opencode(ends, agent, tmp_path):
    options = {"baseURL": f"{ends.url}/v1", "apiKey": KEYS[0]}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"local": {}}}
    (tmp_path / "work/opencode.json").write_text(json.dumps({"model": "sqs/local", "provider": {"sqs": provider}}))
    offline = {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
    agent(["opencode", "run"], [tool_call("read", filePath=name) for name in notes(9)], **offline)


@pytest.mark.parametrize(
    "command",
    [
        "node with_vercel.mjs generate",
        "node with_vercel.mjs stream",
        "python with_pydantic_ai.py openai-chat",
        "python with_pydantic_ai.py openai-responses",
        "python with_pydantic_ai.py anthropic",
        "python with_anthropic.py create",
        "python with_anthropic.py stream",
    ],
)
def test_a_library(ends, agent, command):
    runner, program, manner = command.split()
    copy = shutil.copy(HERE / program, CLIENTS)  # Node looks for packages beside the program.
    settings = {"OPENAI_BASE_URL": f"{ends.url}/v1", "ANTHROPIC_BASE_URL": ends.url}
    settings |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), KEYS[0])
    agent([runner, copy, manner], [tool_call("read", path=name) for name in notes(1)], **settings)


def test_the_docs_give_the_versions_that_ran():
    pinned = [*json.loads((HERE / "package.json").read_text())["dependencies"].items()]
    pinned += re.findall(r"(.+)==(.+)", (HERE / "requirements.txt").read_text())
    page = (ROOT / "docs/agents.md").read_text(encoding="utf-8")
    assert [name for name, version in pinned if version not in page and name != "zod"] == []
