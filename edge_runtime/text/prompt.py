"""Turns a prompt or a chat into the target's tokens."""

import re
import secrets
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from tokenizers import Tokenizer

from edge_runtime.background import in_background
from edge_runtime.text.template import renderer
from sqs_core.errors import InputError
from sqs_core.model.vocabulary import Vocabulary

Message = Mapping[str, str]
Prompt = str | Sequence[Message] | Sequence[int]

MAX_CHARACTERS = 2**21
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}


class Prompter:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self._special = {token.id: token.content for token in vocabulary.added_tokens if token.special}
        texts = sorted(self._special.values(), key=len, reverse=True)
        self._typed_special = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    async def tokens(self, prompt: Prompt, raw: bool, template_options: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, str):
            _check_text(prompt)
            if raw or not self.vocabulary.chat_template:
                tokens = self._raw(prompt)
            elif not prompt.strip():
                raise InputError("the prompt is empty: give it as an argument, or on standard input")
            else:
                tokens = await self._chat([{"role": "user", "content": prompt}], template_options)
        elif len(prompt) == 0:
            raise InputError("the prompt has no messages or tokens")
        elif len(ids := [int(token) for token in prompt if isinstance(token, Integral)]) == len(prompt):
            tokens = ids
        else:
            tokens = await self._chat([_checked(message) for message in prompt], template_options)
        if unknown := [token for token in tokens if not 0 <= token < self.vocabulary.size]:
            raise InputError(
                f"the prompt has token {unknown[0]}, and the model's ids end at {self.vocabulary.size - 1}"
            )
        if not tokens:
            raise InputError("the prompt is empty, and the model has no start token")
        return tokens

    def implied_stops(self, prompt: Prompt) -> tuple[str, ...]:
        """A model with no chat template is shown a script, and would write the user's next line too."""
        is_chat = not isinstance(prompt, str) and isinstance(prompt[0], Mapping)
        return ("\nUser:",) if is_chat and not self.vocabulary.chat_template else ()

    def _raw(self, text: str) -> list[int]:
        tokens, start = self.tokenizer.encode(text, add_special_tokens=False).ids, list(self.vocabulary.start_tokens)
        if not tokens and not start:
            bos = self.tokenizer.token_to_id((self.vocabulary.special_tokens or {}).get("bos_token", ""))
            return [] if bos is None else [bos]
        return list(tokens) if tokens[: len(start)] == start else start + tokens

    async def _chat(self, messages: list[dict[str, str]], options: Mapping[str, Any]) -> list[int]:
        _check_text("".join(message["content"] for message in messages))
        # A special token that a user types is broken by a mark until the template's own have been found.
        mark = secrets.token_hex(12)
        messages = [
            {name: self._typed_special.sub(lambda m: m[0][0] + mark + m[0][1:], text) for name, text in each.items()}
            for each in messages
        ]
        start: Sequence[int] = ()
        if template := self.vocabulary.chat_template:
            named = self.vocabulary.special_tokens or {}
            variables = {"tools": None, "documents": None, **named, "add_generation_prompt": True, **options}
            variables["messages"] = messages
            _check_text(text := await in_background(lambda: renderer.render(template, variables, 2 * MAX_CHARACTERS)))
        else:
            lines = [_SPEAKERS.get(each["role"], f"{each['role']}: ") + each["content"] for each in messages]
            text, start = "\n".join([*lines, "Assistant:"]), self.vocabulary.start_tokens
        return [*start, *self._unmarked(text, mark)]

    def _unmarked(self, text: str, mark: str) -> list[int]:
        """Encode `text`, in which each stretch between special tokens that has a mark is encoded as plain text."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        if mark not in text:
            return list(encoding.ids)
        tokens: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (first, last) in [*zip(encoding.ids, encoding.offsets, strict=True), (None, (len(text), 0))]:
            if token is not None and token not in self._special:
                stretch.append(token)
                continue
            tokens += self._plain(text[start:first].replace(mark, "")) if mark in text[start:first] else stretch
            tokens += [] if token is None else [token]
            stretch, start = [], last
        return tokens

    def _plain(self, text: str) -> list[int]:
        self.tokenizer.encode_special_tokens = True
        try:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        finally:
            self.tokenizer.encode_special_tokens = False


def _checked(message: object) -> dict[str, str]:
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise InputError("each message needs a role and a content, both strings")
    return {"role": message["role"], "content": message["content"]}


def _check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the prompt has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode (at character {error.start}): give it as UTF-8") from None
