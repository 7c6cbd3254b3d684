"""One agent's conversation in each dialect, on a real tiny model at both ends."""

import json

import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime.drafting.backoff import Backoff
from edge_runtime.endpoint.replies import Reply
from parts import tiny
from parts.agents import QWEN, post
from parts.endpoints import HI, endpoint_on_a_thread
from parts.running import Gated, fetch, serving, until
from sqs_core.drafting.model import HintDraft

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Read a file."}
# What the agent thought, said and read on each turn, and what it found.
STEPS = [(f"Not {n - 1}.", f"Trying {n}.", {"path": f"{n}é.py"}, f"X = {n}\n" * (2 + 7 * n % 20)) for n in range(9)]


def chat(system, steps):
    messages = [{"role": "system", "content": system}, *HI]
    for thought, words, arguments, found in steps:
        call = {"id": words, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": words, "reasoning_content": thought, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": words, "content": found})
    return {"messages": messages, "tools": [{"type": "function", "function": READ | {"parameters": SCHEMA}}]}


def responses(system, steps):
    items = [*HI]
    for thought, words, arguments, found in steps:
        items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": words}]})
        items.append({"type": "function_call", "call_id": words, "name": "read", "arguments": json.dumps(arguments)})
        items.append({"type": "function_call_output", "call_id": words, "output": found})
    tool = {"type": "function", "strict": False, "parameters": SCHEMA, **READ}
    return {"instructions": system, "input": items, "tools": [tool]}


def messages(system, steps):
    turns = [*HI]
    for thought, words, arguments, found in steps:
        use = {"type": "tool_use", "id": words, "name": "read", "input": arguments}
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": words}, use]
        turns.append({"role": "assistant", "content": blocks})
        turns.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": words, "content": found}]})
    header = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(steps)};"}
    return {
        "system": [header, {"type": "text", "text": system}],
        "messages": turns,
        "tools": [READ | {"input_schema": SCHEMA}],
    }


DIALECTS = {"chat/completions": chat, "responses": responses, "messages": messages}


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    shape = {"vocab_size": QWEN.vocabulary.size, "max_position_embeddings": 8192}
    shape |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    template = QWEN.template.replace("m.content", "(m.reasoning_content or '') + m.content")
    folder = tmp_path_factory.mktemp("loops") / "model"
    bundle = tiny.bundle(tiny.checkpoint(folder, words=QWEN.words, template=template, ends=tiny.END + 2, **shape))
    target = Gated(OnnxBackend(bundle, threads=1))
    with serving(target) as cloud, endpoint_on_a_thread(bundle.folder, cloud) as target.url:
        yield target


def ask(ends, route, system, steps, length, **fields):
    fields["max_output_tokens" if route == "responses" else "max_tokens"] = length
    reply = fetch(f"{ends.url}/{route}", DIALECTS[route](system, steps) | fields)
    assert reply.status == 200, reply.text
    return json.loads(reply.text)


def test_one_conversation_and_one_seed_give_the_same_tokens_in_every_dialect(ends, monkeypatch):
    results = []
    add = Reply.add
    monkeypatch.setattr(Reply, "add", lambda reply, piece: results.append(piece.result) or add(reply, piece))

    def tokens(route, seed):
        stats = ask(ends, route, "Be brief.", STEPS[:2], 40, seed=seed, temperature=1)["sqs"]
        return stats["prompt_tokens"], *results[-1].token_ids

    one, other = ({tokens(route, seed) for route in DIALECTS} for seed in (1, 2))
    assert len(one) == len(other) == 1 and one != other and len(one.pop()) == 41


@pytest.mark.parametrize("route", DIALECTS)
def test_each_later_turn_of_ten_prefills_only_its_new_tokens_at_both_ends(ends, route, monkeypatch):
    reads = []  # Where each of the draft's steps began, and where it ended.
    run = HintDraft.run

    def watched(self, tokens, *more):
        reads.append((self._cache.length, self._cache.length + len(tokens)))
        return run(self, tokens, *more)

    def wait_for_the_draft(batch):
        """A stream never does, and this answer is short."""
        until(lambda: reads and reads[-1][1] >= batch[0].prompt_length)

    monkeypatch.setattr(HintDraft, "run", watched)
    monkeypatch.setattr(Backoff, "resting", False)  # It would rest, being no faster than its target.
    monkeypatch.setattr(ends, "fault", wait_for_the_draft)
    system = f"{route}: " + "Work. " * 1000
    known = 0
    for turn in range(10):
        reads.clear()
        ends.passes.clear()
        reply = ask(ends, route, system, STEPS[:turn], 4)
        length, usage = reply["sqs"]["prompt_tokens"], reply["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
        assert length > 6000 and cached == ends.passes[0][0][0]
        prefilled = sum(min(rows, length - start) for ((start, rows, _),) in ends.passes if start < length)
        drafted = sum(min(end, length) - start for start, end in reads if start < length)
        assert max(prefilled, drafted) <= length - known
        known = length


def test_a_chat_keeps_its_cache_though_most_of_that_is_not_sent_back(target):
    """Templates drop old reasoning, and with it may rewrite every turn since the first."""

    def counts(*later):
        usage = post(target.url, "chat/completions", messages=[*HI, *later], user="thinker").usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    target.script = f"<think>\n{'Hm. ' * 50}\n</think>\n\nYes."
    first, _ = counts()
    assert counts({"role": "assistant", "content": "Yes." * 50}, *HI)[1] == first
    assert counts({"role": "assistant", "content": "Rewritten."}, *HI)[1] == first
