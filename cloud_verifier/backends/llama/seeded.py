"""Passes for a request whose text must repeat.

llama.cpp's rounding depends on how many rows a decode has, and on the order of a text's cells. Quantised activations
magnify it until a draw changes. So such a request has a context to itself, where its cells are in order, and its text
is always cut into the same decodes: the prompt in fixed blocks, and the answer in steps that round as single rows do.
"""

from dataclasses import replace

import numpy as np

from cloud_verifier.backends import Rows
from cloud_verifier.backends.llama.library import Context, ContextSettings, LlamaModel
from cloud_verifier.backends.llama.sequence import PROMPT_TAIL, KvSequence, SavePoint
from sqs_core.errors import ModelError
from sqs_core.method.sampling import Floats

_BLOCK = 128  # Tokens.
_MAX_STEP = 8


class SeededPasses:
    def __init__(self, model: LlamaModel, settings: ContextSettings) -> None:
        self._model = model
        self._settings = ContextSettings(
            settings.cache_type, settings.threads, _BLOCK, max_scored=_MAX_STEP, whole_windows=True
        )
        self._measured = False
        self.step = 1  # The most rows of an answer in one decode.

    def open(self) -> KvSequence:
        sequence = KvSequence(self._context(self._settings.cells), 0)
        # A GPU's kernels also vary with the length of the text, which a short trial would not show.
        if not (self._measured or self._model.gpus or self._model.has_state):
            self.step = _widest_step(sequence)
            self._measured = True
        return sequence

    def score(self, sequence: KvSequence, rows: Rows, last_prompt_length: int) -> Floats:
        """The sequence's entries were made for a prompt of `last_prompt_length`."""
        try:
            return self._score(sequence, rows, last_prompt_length)
        except Exception:
            sequence.clear()
            raise

    def _score(self, sequence: KvSequence, rows: Rows, last_prompt_length: int) -> Floats:
        answer = max(0, rows.prompt_length - 1)  # The prompt's last token is the first to be scored.
        valid = rows.start
        if valid < answer or last_prompt_length != rows.prompt_length:
            valid = min(valid, answer, max(0, last_prompt_length - 1)) // _BLOCK * _BLOCK
        sequence.rewind(valid)

        while sequence.length < (end := min(sequence.length + _BLOCK, answer)) <= rows.root:
            self._append(sequence, rows, end)
            if self._model.has_state and end == (rows.prompt_length - PROMPT_TAIL) // _BLOCK * _BLOCK:
                sequence.save(SavePoint.PROMPT)
        while answer <= sequence.length < rows.root:
            self._append(sequence, rows, min(sequence.length + self.step, rows.root))
        if self._model.has_state and rows.scored > 1:
            sequence.save(SavePoint.GUESSES)
        logits = [np.empty((0, self._model.width), np.float32)]
        for start in range(rows.root, rows.end, self.step):
            logits.append(self._append(sequence, rows, min(start + self.step, rows.end), scored=True))
        return np.concatenate(logits)

    def _append(self, sequence: KvSequence, rows: Rows, end: int, *, scored: bool = False) -> Floats:
        if end > (cells := sequence.context.settings.cells):
            length = sequence.length
            sequence.move(self._context(2 * cells), 0)
            if sequence.length != length:
                raise MemoryError
        return sequence.append(sequence.unread(rows, end), scored=scored)

    def _context(self, cells: int) -> Context:
        try:
            return Context(self._model, replace(self._settings, cells=cells))
        except ModelError:  # The shared context differs only in size.
            raise MemoryError from None


def _widest_step(sequence: KvSequence) -> int:
    """Up to how many rows a decode gives the bits that single rows do. It depends on the file's types and the CPU."""
    tokens = [(37 * index + 11) % sequence.context.model.width for index in range(_MAX_STEP)]
    single = np.concatenate([sequence.append([token], scored=True) for token in tokens])
    step = 1
    sequence.clear()
    while step < _MAX_STEP and np.array_equal(sequence.append(tokens[: step + 1], scored=True), single[: step + 1]):
        step += 1
        sequence.clear()
    sequence.clear()
    return step
