"""The failures that a user can fix. Each message names the cause and, where there is one, the fix."""


class SqsError(Exception):
    """The base of every error that this project raises on purpose."""


class InputError(SqsError, ValueError):
    """A prompt or a setting is out of range."""


class ModelError(SqsError):
    """A checkpoint or bundle is missing, damaged or unsupported, or two models cannot pair."""


class UnsupportedError(ModelError):
    """The checkpoint is intact, but no tuned graph implements it."""


class SchemaError(SqsError):
    """A finished answer, or a call that was held to its tool's schema, breaks a rule that no grammar could hold."""


class MalformedCallError(SchemaError):
    """A call whose arguments had begun to stream proved to be no call."""


class LinkError(SqsError):
    """The verifier is out of reach, or the connection to it broke."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too.
        raise InputError(f"{name} must be from {low} to {high}, not {value}")
