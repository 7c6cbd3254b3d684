"""Turns tokens into text as they come, holding back what may yet change or prove to be a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_CONTEXT = 4  # Tokens decoded before the new ones, since a decoder may treat a text's first token differently.
_INCOMPLETE = "\ufffd"


class Output:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._window = self._tail(prompt)
        if self._decode().endswith(_INCOMPLETE):  # Half a character of the prompt is no part of the answer.
            self._window = []
        self._shown = len(self._decode())  # Characters of the window that are already out.
        self._held = ""

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode()
        whole = text.rstrip(_INCOMPLETE)
        new, self._shown = whole[self._shown :], max(self._shown, len(whole))
        if whole == text and len(self._window) > 4 * _CONTEXT:
            self._window = self._tail(self._window)
            self._shown = len(self._decode())
        return self._release(new)

    def flush(self) -> str:
        """All that is still held, once no token will follow."""
        if self.stopped:
            return ""
        text = self._release(self._decode()[self._shown :])
        return text if self.stopped else text + self._held

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        """The last few tokens, from the start of a character. Some decoders spoil a run that starts inside one."""
        tails = [list(tokens[-size:]) for size in range(_CONTEXT, 2 * _CONTEXT + 1)]
        return next((tail for tail in tails if not self._tokenizer.decode(tail).startswith(_INCOMPLETE)), tails[0])

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._window, skip_special_tokens=True))

    def _release(self, new: str) -> str:
        text = self._held + new
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        cut = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]
