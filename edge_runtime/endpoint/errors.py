"""What a caller and the log are told of a failure, with the codes and words that OpenAI's clients look for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from aiohttp import web

from edge_runtime.keywords import OptionError
from edge_runtime.text.prompt import PromptTooLongError
from sqs_core.errors import InputError, LinkError, MalformedCallError, SchemaError, SqsError
from sqs_core.plumbing.web.access import RefusedError
from sqs_core.wire.errors import Code, ProtocolError

NOT_STORED = (
    "a response is kept for the key, user and prompt_cache_key that made it, "
    "unless store is false, and only until the endpoint stops or needs the memory"
)
_CODES = {401: "invalid_api_key", 404: "unknown_url", 429: "rate_limit_exceeded"}
_QUOTATION = re.compile(r""":\s|\s['"([{]|, not """)  # Where a message may begin to repeat its input.


class FieldError(InputError):
    def __init__(self, name: str, complaint: str, code: str = "invalid_value") -> None:
        super().__init__(f"{name[:100]} {complaint}")
        self.name = name[:100]
        self.code = code


class NotStoredError(FieldError):
    def __init__(self, name: str, code: str) -> None:
        super().__init__(name, f"was not found: {NOT_STORED}. Send the whole conversation in input", code)


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    cause: Exception | None = None

    @classmethod
    def of(cls, error: Exception, field_names: Mapping[str, str]) -> "ErrorReply":
        """`field_names` has the request's field for each option of the Python API that goes by another name."""
        return replace(cls._described(error, field_names), cause=error)

    @classmethod
    def _described(cls, error: Exception, field_names: Mapping[str, str]) -> "ErrorReply":
        match error:
            case OptionError():
                field = field_names.get(error.name, error.name)
                return cls(400, _naming(field, error), "invalid_value", field)
            case FieldError():
                return cls(404 if isinstance(error, NotStoredError) else 400, str(error), error.code, error.name)
            case PromptTooLongError():  # LiteLLM and aider know it by its first words, and LangChain by its code.
                message = f"This model's maximum context length is {error.limit + 1} tokens: {error}"
                return cls(400, message, "context_length_exceeded")
            case RefusedError():
                return cls(error.status, str(error), _CODES.get(error.status))
            case web.HTTPClientError():
                return cls(error.status, error.text or str(error), _CODES.get(error.status))
            case InputError() | web.RequestPayloadError() | ProtocolError(code=Code.INVALID_REQUEST):
                return cls(400, str(error))
            case MalformedCallError():
                return cls(502, str(error), "malformed_tool_call")
            case SchemaError():
                return cls(502, str(error), "schema_violation")
            case SqsError():
                return cls(503 if isinstance(error, LinkError) else 502, str(error))
            case _:
                return cls(500, f"{type(error).__name__}: {error}")


def _naming(field: str, error: OptionError) -> str:
    """The message must name the field too, since Anthropic's errors have no `param`."""
    message = str(error)
    if message.startswith(f"{error.name} "):
        return field + message.removeprefix(error.name)
    return message if field in message else f"{field}: {message}"


def logged_cause(error: Exception) -> str:
    """As much of the message as cannot hold a caller's text."""
    if isinstance(error, InputError) or (isinstance(error, ProtocolError) and error.code == Code.INVALID_REQUEST):
        return _QUOTATION.split(str(error), maxsplit=1)[0]
    if isinstance(error, SqsError | web.HTTPClientError) and not isinstance(error, SchemaError):
        return str(error)
    return type(error).__name__
