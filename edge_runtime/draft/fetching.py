"""The steps from a draft's name to its bundle. A pair is checked from small files, before any large download."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import ParamSpec, TypeVar

from edge_runtime.target import Target
from sqs_core.checkpoint import Checkpoint
from sqs_core.drafting.candidates import Candidate
from sqs_core.drafting.translation import check_coverage
from sqs_core.model.bundle import Bundle
from sqs_core.model.store import NotExportedError, obtain
from sqs_core.wire.messages import MAX_VOCABULARY

P = ParamSpec("P")
T = TypeVar("T")


def exported(name: str, provider: str) -> Bundle | None:
    """The bundle, if it needs no export. It blocks."""
    try:
        return obtain(name, provider=provider, export=False)
    except NotExportedError:
        return None


def check_checkpoint(name: str, target: Target | None, *, quiet: bool = False) -> Path:
    """Raise if the model is out of reach, or cannot draft for the target. Return the folder with its small files."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack:
        if quiet and not are_progress_bars_disabled():  # They would break up the text of an answer.
            disable_progress_bars()  # It is a context manager only in releases that optimum does not take.
            stack.callback(enable_progress_bars)
        checkpoint = Checkpoint(name)
        tokenizer = checkpoint.tokenizer(MAX_VOCABULARY)[0]
    if target:
        check_coverage(checkpoint.name, tokenizer, target.info.model, target.tokenizer)
    return checkpoint.folder


def download_notice(candidate: Candidate, folder: Path) -> str:
    """What fetching takes, given what the hub's cache already has."""
    download = "" if any(folder.glob("*.safetensors")) else f"downloaded ({candidate.megabytes} MB) and "
    return f"{download}exported once"


async def in_background(task: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Run a long task, such as an export, on a thread that neither Ctrl-C nor the client's close need wait for."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task(*arguments, **keywords))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
