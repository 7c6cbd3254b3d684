"""`sqs-edge serve` as an agent meets it: with keys, on a target that knows tools, through the openai client's types."""

import json
from contextlib import contextmanager
from dataclasses import replace

import anthropic
import numpy as np
import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from parts.endpoints import endpoint_on_a_thread
from parts.running import fetch, process, serving
from parts.tables import TableBackend
from parts.tool_templates import FAMILIES

QWEN = FAMILIES["qwen"]
KEYS = ["key-of-ann", "key-of-bob", "key-of-cy"]
BEARER = {"Authorization": f"Bearer {KEYS[0]}"}
EVENT = TypeAdapter(ResponseStreamEvent)


def edge(*flags):
    return process("sqs-edge", "serve", "--port=0", "--threads=1", *flags, ready=r"at (http\S+)/v1")


def api_at(url, key=KEYS[0]):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def anthropic_at(url, key=KEYS[0]):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def post(url, route, **body):
    """The reply, or the events of a stream. With no coercion, each must be of the openai client's type."""
    reply = fetch(f"{url}/v1/{route}", body, BEARER)
    assert reply.status == 200, reply.text
    if not body.get("stream"):
        return (Response if route == "responses" else ChatCompletion).model_validate_json(reply.text, strict=True)
    blocks = reply.text.removesuffix("\n\n").split("\n\n")
    if route != "responses":
        assert blocks.pop() == "data: [DONE]"
        return [ChatCompletionChunk.model_validate_json(each.removeprefix("data: "), strict=True) for each in blocks]
    events = [EVENT.validate_json(each.partition("\ndata: ")[2], strict=True) for each in blocks]
    assert [each.partition("\n")[0] for each in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def error_of(url, route, **body):
    reply = fetch(f"{url}/v1/{route}", body, BEARER)
    assert reply.status == 400, reply.text
    return json.loads(reply.text)["error"]


class Scripted(TableBackend):
    """A target that says `script` after each prompt, and keeps the prompt's text."""

    tokenizer_json = QWEN.words.to_str()
    script = ""
    prompt = ""

    def __init__(self):
        template = "{% if verbosity %}({{ verbosity }}){% endif %}" + QWEN.template
        super().__init__(self.row, replace(QWEN.vocabulary, chat_template=template))

    def row(self, tokens):
        opening = QWEN.words.encode("<|im_start|>assistant\n").ids
        starts = [at for at in range(len(tokens)) if list(tokens[at : at + len(opening)]) == opening]
        start = starts[-1] + len(opening) if starts else 1
        self.prompt = QWEN.words.decode(list(tokens[:start]), skip_special_tokens=False)
        script = QWEN.words.encode(self.script + "<|im_end|>").ids
        return 40.0 * (np.arange(QWEN.vocabulary.size) == script[min(len(tokens) - start, len(script) - 1)])


class Responder(TableBackend):
    """A target that says `respond(prompt)`, and is quick however long the prompt is."""

    chunk = 4096
    max_rows = 8192

    def __init__(self, respond, family=QWEN):
        super().__init__(None, family.vocabulary, context=2**18)
        self.tokenizer_json = family.words.to_str()
        self.respond = respond
        self.prompts = []  # Of each request, as text.
        self._words = family.words
        self._text = self._script = None

    def logits(self, rows):
        rows.cache[rows.start :] = rows.tokens
        if rows.text is not self._text:
            self._text = rows.text
            self.prompts.append(self._words.decode(list(rows.text[: rows.prompt_length]), skip_special_tokens=False))
            self._script = self._words.encode(self.respond(self.prompts[-1]) + "<|im_end|>").ids
        places = [rows.root + 1 + len(rows.guesses_to(row)) - rows.prompt_length for row in range(rows.scored)]
        said = [self._script[min(place, len(self._script) - 1)] for place in places]
        return 40.0 * np.eye(self.info.vocabulary.size)[said]


@contextmanager
def responding(family=QWEN):
    """A `Responder` that says its `script`, with the `url` of an endpoint before it."""
    target = Responder(lambda _: target.script, family)
    target.script = "Yes."
    with serving(target) as target.cloud, endpoint_on_a_thread("", target.cloud, KEYS, {}) as url:
        target.url = url.removesuffix("/v1")
        yield target


def events_of(reply):
    assert reply.status == 200, reply.text
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
