"""Picks the fastest runner whose logits match those of the model's own forward pass."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.torch.graphs import RUNS_BEFORE_CAPTURE, Recorder
from cloud_verifier.backends.torch.paged import PagedRunner
from cloud_verifier.backends.torch.single import SingleRunner
from sqs_core.errors import ModelError
from sqs_core.method.sampling import NOT_FINITE

_log = logging.getLogger(__name__)

Runner = PagedRunner | SingleRunner

_TEXT = 3, 1, 4, 1, 5, 9, 2, 6
_OTHER_TEXT = 2, 7, 1, 8, 2, 8, 1  # It is padded to the same shapes.


def best_runner(model: Any, context: int, chunk: int, max_rows: int) -> Runner:
    expected = _plain_trial(model)
    own_attention = model.config._attn_implementation
    choices: dict[str, Callable[[], Runner]] = {
        "the model runs one request a pass": partial(_paged, model, context, chunk, max_rows),
        "the model reruns its whole text on every pass": partial(SingleRunner, model, cached=True),
    }
    for warning, make in choices.items():
        try:
            _check(runner := make(), expected, model.dtype)
            return runner
        except Exception as error:  # However a model fails to fit a runner, the next is tried.
            _log.warning(warning, extra={"fields": {"cause": str(error) or type(error).__name__}})
        if model.config._attn_implementation != own_attention:
            model.set_attn_implementation(own_attention)
    return SingleRunner(model, cached=False)


def paged_runner(model: Any, context: int, chunk: int) -> PagedRunner:
    """For a draft, which has no use for another runner, or for whole rows of logits. It raises what does not fit."""
    expected = _plain_trial(model)
    _check(runner := _paged(model, context, chunk, len(_TEXT)), expected, model.dtype)
    return runner


def graphs_work(runner: PagedRunner, recorder: Recorder, dtype: torch.dtype) -> bool:
    """Whether graphs recorded on one text give the eager pass's logits on another. If not, the log says why."""
    expected = _trial(runner, _TEXT)
    runner.allocate(runner.cache_bytes(len(_TEXT)), recorder)
    for _ in range(RUNS_BEFORE_CAPTURE):
        _trial(runner, _OTHER_TEXT)
    if not _agree(_trial(runner, _TEXT), expected, dtype):
        runner.graphs.turn_off("a replay gave other logits than the eager pass")
    return runner.graphs.recorder is not None


def _paged(model: Any, context: int, chunk: int, max_rows: int) -> PagedRunner:
    runner = PagedRunner(model, context, chunk, max_rows)
    runner.allocate(runner.cache_bytes(len(_TEXT)))
    return runner


def _plain_trial(model: Any) -> Tensor:
    expected = _trial(SingleRunner(model, cached=False), _TEXT)
    if expected.isnan().any():
        raise ModelError(NOT_FINITE)
    return expected


def _check(runner: Runner, expected: Tensor, dtype: torch.dtype) -> None:
    if not _agree(_trial(runner, _TEXT), expected, dtype):
        raise NotImplementedError("its logits changed")


def _trial(runner: Runner, text: Sequence[int]) -> Tensor:
    """Run most of a text and two wrong guesses, take those back, and return p at the text's last two tokens."""
    cache: Any = runner.open()
    start = len(text) - 2
    first = Rows(cache, text, 0, [*text[:start], 0, 0], chain(3))
    runner.start([first])().cpu()
    runner.keep(first, [0])
    logits = runner.start([Rows(cache, text, start, text[start:], chain(2))])()[:2].float().cpu()
    runner.release(cache)
    return logits.softmax(1)


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype == torch.float32 else 0.1  # Total variation. Half precision differs by kernel.
    return bool((ours - theirs).abs().sum(1).max() / 2 < tolerance)
