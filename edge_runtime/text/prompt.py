"""Turns a prompt or a chat into the target's tokens."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tokenizers import AddedToken, Tokenizer

from edge_runtime.keywords import JsonMapping
from edge_runtime.options import Options
from edge_runtime.text import chat
from edge_runtime.text.formats import HERMES, SMOLLM2, call_format, tool_template
from edge_runtime.text.infill import Infill, InfillFormat
from edge_runtime.text.output import REASONING_MARKER
from edge_runtime.text.sample import SAMPLE_NAME, SAMPLE_RESULT, SAMPLE_TOOL, TemplateSamples
from edge_runtime.text.sandbox import sandbox
from sqs_core.errors import InputError
from sqs_core.vocabulary import Vocabulary, control_tokens

Prompt = str | Sequence[JsonMapping] | Sequence[int] | Infill

_CHUNK = 2**16  # Characters counted at a time. Tokenising takes about 200 bytes of memory for each.
_CUT_TOKENS = 512  # Cutting a chunk out of its text adds fewer tokens than this, and less than doubles them.
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}


class PromptTooLongError(InputError):
    """The prompt leaves no room for an answer. `length` is a lower bound if it was not tokenised to its end."""

    def __init__(self, length: int, limit: int, exact: bool = True) -> None:
        count = length if exact else f"at least {length}"
        super().__init__(f"the prompt has {count} tokens, and the model needs fewer than {limit + 1}: shorten it")
        self.length = length
        self.limit = limit


class _AliasedTokenizer:
    """A second tokenizer on the same model. It knows `controls` only by secret aliases, which no user can type."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, controls: Iterable[str]) -> None:
        self._aliases = {content: f"<{secrets.token_hex(12)}>" for content in controls}
        self.controls = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        self._tokenizer = Tokenizer(tokenizer.model)
        self._tokenizer.normalizer = tokenizer.normalizer
        self._tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        names = {self._aliases.get(token.content, token.content): token for token in vocabulary.added_tokens}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._tokenizer.add_tokens([AddedToken(name, **{f: getattr(names[name], f) for f in flags}) for name in names])
        self._real_ids = {self._tokenizer.token_to_id(name): token.id for name, token in names.items()}

    def encode(self, text: str) -> list[int]:
        return [self._real_ids.get(token, token) for token in _tokenize(self._tokenizer, text)]

    def encode_marked(self, text: str, mark: str) -> list[int]:
        """A control token stays text if `mark` breaks it."""
        return self.encode(self.controls.sub(lambda m: self._aliases[m[0]], text).replace(mark, ""))


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, model: str = "the target") -> None:
        if vocabulary.chat_template:
            sandbox.start()
        self._model = model
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._named = vocabulary.special_tokens or {}
        self._without_tools = TemplateSamples(vocabulary.chat_template or "", vocabulary)
        self._with_tools = TemplateSamples(tool_template(vocabulary), vocabulary)
        self._call_format = call_format(vocabulary)
        special = [token.content for token in vocabulary.added_tokens if token.special]
        self._plain = _AliasedTokenizer(tokenizer, vocabulary, special)
        self._strict = _AliasedTokenizer(tokenizer, vocabulary, (t.content for t in control_tokens(vocabulary)))
        self.infill = InfillFormat(tokenizer, self._strict.encode)

    def encode(self, prompt: Prompt, options: Options, limit: int) -> list[int]:
        """It blocks, and any number of threads may call it at once. Under `tool_choice` "none", no tool is shown."""
        for name in ("tools", "json_schema", "template_options"):
            chat.check_nesting(name, getattr(options, name))
        tools = [tool for tool in options.tools if options.tool_choice != "none" and not tool.get("defer_loading")]
        if isinstance(prompt, Infill):
            self._refuse_early("".join(prompt.texts), limit)
            tokens = [*self.vocabulary.start_tokens, *self.infill.encode(prompt)]
        elif self.is_chat(prompt, options.raw):
            if isinstance(prompt, str) and not prompt.strip():
                raise InputError("the prompt is empty: give it as an argument, or on standard input")
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = self._chat(messages, tools, options, limit)
        elif tools:
            raise InputError("tools need a chat and a chat template: a raw prompt has no place for them")
        elif isinstance(prompt, str):
            tokens = self._raw(prompt, limit)
        else:
            tokens = [int(token) for token in prompt if isinstance(token, Integral)]
        if not tokens:
            raise InputError("the prompt is empty: it has no messages or tokens")
        if len(tokens) > limit:
            raise PromptTooLongError(len(tokens), limit)
        if bad := [token for token in tokens if not 0 <= token < self.vocabulary.size]:
            raise InputError(f"the prompt has token {bad[0]}, and the model's ids end at {self.vocabulary.size - 1}")
        return tokens

    def encode_text(self, text: str) -> list[int]:
        """Plain text: no special token is added or recognised."""
        return self._plain.encode(text)

    def is_chat(self, prompt: Prompt, raw: bool) -> bool:
        if isinstance(prompt, str):
            return not raw and bool(self.vocabulary.chat_template)
        return not (isinstance(prompt, Infill) or all(isinstance(token, Integral) for token in prompt))

    def _raw(self, text: str, limit: int) -> list[int]:
        self._refuse_early(text, limit)
        tokens = _tokenize(self.tokenizer, text)
        start = list(self.vocabulary.start_tokens)
        if not tokens and not start:
            return _tokenize(self.tokenizer, self._named.get("bos_token", ""))
        return tokens if tokens[: len(start)] == start else start + tokens

    def _chat(self, given: Sequence[Any], tools: Sequence[JsonMapping], options: Options, limit: int) -> list[int]:
        mark = str(secrets.randbits(96))  # Digits, which no filter of a template changes.
        samples = self._with_tools if tools else self._without_tools
        messages: Sequence[JsonMapping] = [self._marked_message(chat.checked(each, samples), mark) for each in given]
        if options.continue_final_message and (not messages or "tool_calls" in messages[-1]):
            raise InputError("continue_final_message needs a last message that ends in text")
        if any(each["role"] in chat.SYSTEM_ROLES for each in messages[1:]) and not samples.shows_every_system_message:
            messages = chat.with_one_system_message(messages)
        elif any(each["role"] == "developer" for each in messages) and not samples.shows_a_developer_message:
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        tools, schema = _marked([tools, options.json_schema if tools else None], self._strict.controls, mark)
        messages, tools = self._fitted(messages, tools, samples, schema is not None)
        if schema is not None:
            messages = chat.with_schema_guide(messages, schema)
        variables = {"tools": tools or None, "documents": None, **self._named, **_template_variables(options)}
        text = (_continued if options.continue_final_message else _rendered)(samples.template, messages, variables)
        if self._call_format and (turn := self._call_format.turn) and variables["add_generation_prompt"]:
            text += turn[1] if text.endswith(turn[0]) else ""
        self._refuse_early(text.replace(mark, ""), limit)
        start = () if samples.template else self.vocabulary.start_tokens
        return [*start, *(self._strict.encode_marked(text, mark) if mark in text else _tokenize(self.tokenizer, text))]

    def _marked_message(self, message: JsonMapping, mark: str) -> JsonMapping:
        """No control token may come from a tool. An answer keeps its reasoning markers, which templates read."""
        role = message["role"]
        channels = self._call_format and self._call_format.channels
        keeps_reasoning = role == "assistant" and not (channels and channels.final)  # Harmony's template refuses them.
        return {
            _marked(key, self._strict.controls, mark): (
                _marked(value, self._strict.controls, mark)
                if role == "tool" or key == "tool_calls"
                else _marked(value, self._plain.controls, mark, keeps_reasoning)
            )
            for key, value in message.items()
        }

    def _fitted(
        self, messages: Sequence[JsonMapping], tools: Sequence[JsonMapping], samples: TemplateSamples, as_json: bool
    ) -> tuple[Sequence[JsonMapping], Sequence[JsonMapping]]:
        """The messages and tools to give the template, such that it leaves none of them out."""
        has_calls = any("tool_calls" in each for each in messages)
        has_results = any(each["role"] == "tool" for each in messages)
        if not (tools or has_calls or has_results):
            return messages, tools
        sample = samples.exchange
        if (has_calls and SAMPLE_NAME not in sample) or (has_results and SAMPLE_RESULT not in sample):
            messages = chat.with_calls_as_text(messages, SMOLLM2 if self._call_format is SMOLLM2 else HERMES, as_json)
        elif has_calls:
            if any(len(each.get("tool_calls", ())) > 1 for each in messages) and not samples.shows_parallel_calls:
                messages = chat.with_single_calls(messages)
            if not samples.takes_words_and_reasoning_with_a_call:
                messages = [chat.with_words_as_reasoning(each) for each in messages]
        if self._call_format and self._call_format.has_short_ids:
            messages = [chat.with_short_ids(each) for each in messages]
        if self._call_format and self._call_format.needs_text_annotations:
            tools = [chat.with_text_annotations(each) for each in tools]
        if not tools or SAMPLE_TOOL in sample:
            return messages, tools
        if self._call_format is not SMOLLM2:
            raise InputError(f"{self._model}'s chat template ignores tools: serve another model, or leave them out")
        return chat.with_tools_guide(messages, tools, as_json), ()

    def _refuse_early(self, text: str, limit: int) -> None:
        """Count a long text a chunk at a time, and only until it is sure not to fit."""
        if len(text) <= max(_CHUNK, 8 * limit):
            return
        swallowing = [re.escape(each.content) for each in self.vocabulary.added_tokens if each.lstrip or each.rstrip]
        if swallowing and len(parts := re.split(f"({'|'.join(swallowing)})", text)) > 1:
            text = "".join(map(str.strip, parts))  # Space beside such a token may cost nothing.
        length = 0
        for start in range(0, len(text), _CHUNK):
            count = len(_tokenize(self.tokenizer, text[start : start + _CHUNK]))
            length += count - min(count // 2, _CUT_TOKENS)
            if length > limit:
                raise PromptTooLongError(length, limit, exact=False)


def _template_variables(options: Options) -> dict[str, Any]:
    variables: dict[str, Any] = {"add_generation_prompt": not options.continue_final_message}
    if effort := options.reasoning_effort:  # Templates read one name or the other.
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= options.template_options
    if options.add_generation_prompt is not None:
        variables["add_generation_prompt"] = options.add_generation_prompt
    return variables


def _marked(value: Any, controls: re.Pattern[str], mark: str, keeps_reasoning: bool = False) -> Any:
    """Break each typed control token with `mark`."""
    if isinstance(value, str):
        return controls.sub(
            lambda m: m[0] if keeps_reasoning and REASONING_MARKER.search(m[0]) else m[0][0] + mark + m[0][1:], value
        )
    if isinstance(value, Mapping):
        return dict(_marked(list(value.items()), controls, mark, keeps_reasoning))
    if isinstance(value, list | tuple):
        return [_marked(each, controls, mark, keeps_reasoning) for each in value]
    return value


def _rendered(template: str, messages: Sequence[JsonMapping], variables: JsonMapping) -> str:
    if template:
        return str(sandbox.run("render", template, {**variables, "messages": messages}))
    lines = [_SPEAKERS.get(each["role"], f"{each['role']}: ") + each["content"] for each in messages]
    return "\n".join([*lines, "Assistant:"] if variables["add_generation_prompt"] else lines)


def _continued(template: str, messages: Sequence[JsonMapping], variables: JsonMapping) -> str:
    """The chat up to the last word of its last message."""
    if variables["add_generation_prompt"]:
        raise InputError("continue_final_message and add_generation_prompt exclude each other: set only one")
    end = str(secrets.randbits(96))
    last = {**messages[-1], "content": f"{messages[-1]['content']}{end} "}  # The space shows if the template trims.
    text, found, rest = _rendered(template, [*messages[:-1], last], variables).rpartition(end)
    if not found:
        raise InputError("continue_final_message is set, and the target's chat template leaves the last message out")
    return text if rest.startswith(" ") else text.rstrip()


def _tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode (it has {surrogate[0]!a}): give it as UTF-8")
    return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)  # Unlike encode, it frees the GIL.
