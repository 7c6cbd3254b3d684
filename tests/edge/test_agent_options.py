"""Schemas, log-probabilities and interleaved conversations, through the Python API."""

import json
from dataclasses import replace

import jsonschema
import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client, InputError
from edge_runtime.drafting.backoff import Backoff
from edge_runtime.keywords import OptionError
from edge_runtime.options import Options
from parts import tiny
from parts.running import Gated, serving, until
from parts.tool_templates import FAMILIES
from sqs_core.drafting.model import HintDraft, WholeDraft
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.info import Info

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}


def test_a_schema_holds_under_every_scheme_and_masks_the_draft(pair, slow):
    with serving(slow) as url, Client(pair.draft, url, threads=1) as client:
        results = {
            scheme: client.generate("Hi", scheme=scheme, json_schema=SCHEMA, seed=1, temperature=1)
            for scheme in ("cloud", "c-sqs", "coupled", "auto")
        }
        again = client.generate("Hi", scheme="c-sqs", json_schema=SCHEMA, seed=1, temperature=1)
    for result in results.values():
        jsonschema.validate(json.loads(result.text), SCHEMA)
        assert result.finish_reason == "stop" and "failed" not in result.stats.note
    assert results["cloud"].token_ids == results["coupled"].token_ids == results["auto"].token_ids
    assert again.token_ids == results["c-sqs"].token_ids
    assert again.stats.accepted > again.stats.tokens / 3  # With no mask, a random draft would never spell a key.
    assert results["auto"].stats.accepted_from["grammar"] > 0


def test_the_draft_alone_takes_no_schema_and_reports_no_logprobs(client):
    with pytest.raises(InputError, match="needs the verifier"):
        client.generate("Hi", scheme="local", json_schema=SCHEMA)
    with pytest.raises(InputError, match="logprobs"):
        client.generate("Hi", fallback="local", logprobs=0)


@pytest.mark.parametrize("scheme", ["c-sqs", "auto"])
def test_each_piece_has_its_logprob(client, scheme):
    *pieces, last = client.stream("Hi", scheme=scheme, logprobs=3, temperature=0, max_tokens=12, ignore_eos=True)
    assert last.result.logprobs == [piece.logprob for piece in pieces]
    for piece in pieces:
        assert len(piece.logprob.top) == 3 and piece.logprob.token_id == piece.token_id
        assert piece.logprob.top[0] == replace(piece.logprob, top=())  # Greedy text takes the likeliest.
    spelt = bytes(byte for piece in pieces for byte in piece.logprob.bytes)
    assert spelt.decode(errors="replace") == tiny.tokenizer().decode(last.result.token_ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "option",
    [
        {"tools": [{"name": "pick"}]},
        {"tools": [TOOL, TOOL]},
        {"tools": [{"type": "function", "function": {"name": "pick", "parameters": "none"}}]},
        {"tool_choice": "pick"},
        {"json_schema": '{"type": "object"}'},
        {"json_schema": {"const": float("nan")}},
        {"logprobs": 21},
        {"reasoning_effort": 3},
    ],
)
def test_a_bad_option_carries_its_name(option):
    with pytest.raises(OptionError) as caught:
        Options.given(option)
    assert caught.value.name == next(iter(option))


@pytest.mark.parametrize(("option", "grammar"), [({"json_schema": SCHEMA}, "start: /a/"), ({"logprobs": 0}, "")])
def test_what_an_older_verifier_lacks_is_refused_by_name(option, grammar):
    with pytest.raises(InputError, match=f"{next(iter(option))}.*upgrade"):
        Options.given(option).opening(Info("old", "", "", 64, "0", Vocabulary(16, "")), [1], grammar=grammar)


def test_agents_that_interleave_and_share_a_system_prompt_read_only_their_new_tokens(pair, cloud, monkeypatch):
    fed = []
    run = WholeDraft.run
    monkeypatch.setattr(WholeDraft, "run", lambda self, tokens, *a: fed.append(len(tokens)) or run(self, tokens, *a))
    system = tiny.some_tokens(200)
    texts = [[*system, *[agent] * 30] for agent in range(5)]
    options = {"scheme": "c-sqs", "draft_length": 1, "seed": 1, "max_tokens": 3, "ignore_eos": True}
    with Client(pair.draft, cloud, threads=1) as client:
        for turn in range(4):
            for agent, text in enumerate(texts):
                fed.clear()
                answer = client.generate(text, **options).token_ids
                assert sum(fed) < 55 or (turn, agent) == (0, 0)
                text += [*answer, *[agent + turn] * 30]
        continued = client.generate(texts[-1], **options).token_ids
    with Client(pair.draft, cloud, threads=1) as cold:
        assert cold.generate(texts[-1], **options).token_ids == continued


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    qwen = FAMILIES["qwen"]
    shape = {"vocab_size": qwen.vocabulary.size, "max_position_embeddings": 4608}
    shape |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    folder = tmp_path_factory.mktemp("roomy") / "model"
    return tiny.bundle(tiny.checkpoint(folder, words=qwen.words, template=qwen.template, ends=tiny.END + 2, **shape))


@pytest.mark.parametrize(("scheme", "draft"), [("auto", HintDraft), ("c-sqs", WholeDraft)])
def test_the_fourth_turn_of_4000_tokens_prefills_only_its_new_tokens_on_both_ends(roomy, scheme, draft, monkeypatch):
    """Two agents take turns under one key, with the same instructions and tools."""
    reads = []  # Where each of the draft's steps began, and where it ended.
    run = draft.run

    def watched(self, tokens, *more):
        reads.append((self._cache.length, self._cache.length + len(tokens)))
        return run(self, tokens, *more)

    monkeypatch.setattr(draft, "run", watched)
    monkeypatch.setattr(Backoff, "resting", False)  # It would rest, being no faster than its target.
    target = Gated(OnnxBackend(roomy, threads=1))
    system = {"role": "system", "content": "Pick. " * 250}
    chats = [[system, {"role": "user", "content": task * 100}] for task in "ab"]
    known = [0, 0]  # The tokens of each chat's last prompt.
    call = {"id": "1", "function": {"name": "pick", "arguments": "{}"}}
    options = {"scheme": scheme, "tools": [TOOL], "max_tokens": 4, "ignore_eos": True}
    with serving(target) as url, Client(roomy.folder, url, threads=1) as client:
        for turn in range(4):
            for agent, chat in enumerate(chats):
                reads.clear()
                target.passes.clear()
                length = 4608 - client.room(chat, **options)
                if scheme == "auto":  # It never waits for the draft, so hold the answer until the prompt has been read.
                    target.fault = lambda _, length=length: until(lambda: reads and reads[-1][1] >= length)
                client.chat(chat, **options)
                if turn == 3:
                    assert length >= 4000 and length - known[agent] < 800
                    assert min(start for start, _ in reads) >= known[agent] <= target.passes[0][0][0]
                known[agent] = length
                chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(turn) * 660}]
