"""Lets commands share a group of flags."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def together(*flags: Any) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply
