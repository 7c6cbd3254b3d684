"""sqs-edge chat."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_runtime.cli.flags import answer_flags, show_drafts_flag, take_client_settings
from edge_runtime.cli.screen import Screen, summary
from sqs_core.errors import InputError, LinkError
from sqs_core.plumbing.terminal import decode_text, note
from sqs_core.wire.errors import ProtocolError

if TYPE_CHECKING:
    from edge_runtime.client import Client

_HELP = """\
/clear    Forget the chat, here and at the verifier.
/exit     End the chat, as do /quit and Ctrl-D.
/help     Show this list. Any other line goes to the model.
Ctrl-C    Stop an answer.
Up, Down  Bring back what you typed before."""


@click.command()
@click.option("--system", metavar="TEXT", help="A system prompt. It is never dropped.")
@show_drafts_flag
@answer_flags()
def chat(system: str | None, show_drafts: bool, **flags: Any) -> None:
    """Talk with the target. Both ends keep their caches between turns.

    \b
    Example:
      sqs-edge chat --draft HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer briefly."
    """
    from edge_runtime.client import Client

    with Client(**take_client_settings(flags)) as client:
        conversation = _Chat(client, system, show_drafts, flags)
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        lines = _lines()
        while (line := next(lines, "/exit")).strip() not in ("/exit", "/quit"):
            if line.strip() == "/clear":
                conversation.clear()
                lines = _lines()  # The old prompt holds the history in memory.
            elif line.strip() in ("/help", "/?"):
                click.echo(_HELP, err=True)
            elif line.strip():
                try:
                    conversation.answer(line)
                except KeyboardInterrupt:
                    note("[stopped]")
                except (InputError, LinkError, ProtocolError) as error:
                    if not sys.stdin.isatty():  # Nobody is there to try again.
                        raise
                    note(f"error: {error}")


class _Chat:
    def __init__(self, client: "Client", system: str | None, show_drafts: bool, flags: dict[str, Any]) -> None:
        from edge_runtime.options import Options

        self._turns: list[dict[str, str]] = []
        self._client = client
        self._show_drafts = show_drafts
        self._system = [{"role": "system", "content": system}] if system else []
        self._options: dict[str, Any] = dict(flags)
        if (options := Options.given(flags)).scheme.drafter == "rounds":  # One sparsifier carries β through the chat.
            self._options["sparsifier"] = options.chosen_sparsifier()
        self._context = client.room([0], **self._options) + 1  # This also reaches the cloud before anything is typed.

    def answer(self, line: str) -> None:
        question = {"role": "user", "content": line}
        self._make_room(question)
        screen = Screen(self._show_drafts, self._options["scheme"])
        pieces = []
        try:
            with closing(self._client.stream([*self._system, *self._turns, question], **self._options)) as stream:
                for piece in stream:
                    pieces.append(piece)
                    screen.show(piece)
        finally:
            screen.end()
            if pieces:  # An answer that was cut short was still said.
                said = {"role": "assistant", "content": "".join(piece.text for piece in pieces).strip()}
                reasoning = "".join(piece.reasoning for piece in pieces)
                self._turns += [question, said | ({"reasoning_content": reasoning} if reasoning else {})]
        assert piece.result is not None
        note(summary(piece.result))

    def clear(self) -> None:
        self._turns.clear()
        _history_file().unlink(missing_ok=True)
        try:
            self._client.forget(**self._options)
            note("The chat is forgotten.")
        except LinkError as error:
            note(f"The chat is forgotten here, but the verifier could not be told ({error}).")
            note("It may hold the text until it needs the memory, but no new request can reach it.")

    def _make_room(self, question: dict[str, str]) -> None:
        def room(dropped: int) -> int:
            return self._client.room([*self._system, *self._turns[2 * dropped :], question], **self._options)

        wanted = min(self._options["max_tokens"] or self._context, self._context // 4)
        count = len(self._turns) // 2
        if count == 0 or room(0) >= wanted or room(count) < 1:  # A question that cannot fit costs no history.
            return
        dropped = next((dropped for dropped in range(1, count) if room(dropped) >= wanted), count)
        del self._turns[: 2 * dropped]
        note(f"[the context is full: dropped the oldest {'turn' if dropped == 1 else f'{dropped} turns'}]")


def _history_file() -> Path:
    from sqs_core.model.store import cache_folder

    return cache_folder() / "chat-history"


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        for line in sys.stdin.buffer:
            yield decode_text(line, "standard input").rstrip("\n")
        return

    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.output import create_output

    (history := _history_file()).parent.mkdir(parents=True, exist_ok=True)
    history.touch(0o600)
    session = PromptSession[str]("> ", history=FileHistory(history), output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()
