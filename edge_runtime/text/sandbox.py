"""Renders a chat template as transformers does. It runs as a process of its own, which the edge can kill.

Each line of its input holds {"template", "variables", "limit"}, and is answered by {"text"} or {"error"}.
"""

import json
import signal
import sys
import time
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 1 << 30
_CPU_SECONDS = 20  # For each template, in case the edge dies before it can kill this process.


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _render(template: str, variables: dict[str, Any], limit: int) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    parts, length = [], 0
    for part in environment.from_string(template).generate(variables):
        if (length := length + len(part)) > limit:
            _refuse(f"its output is over {limit} characters")
        parts.append(part)
    return "".join(parts)


def _bound_the_next() -> None:
    if sys.platform != "win32":
        import resource

        seconds = int(time.process_time()) + _CPU_SECONDS
        for kind, most in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, _MEMORY_BYTES)):
            with suppress(ValueError, OSError):  # macOS refuses a limit on memory.
                resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the edge.
    for line in sys.stdin:
        _bound_the_next()
        try:
            answer = {"text": _render(**json.loads(line))}
        except Exception as error:
            answer = {"error": str(error)[:500] or type(error).__name__}
        print(json.dumps(answer), flush=True)
