"""What a request's schemas ask of its answer, and the check of the finished answer against them."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from edge_runtime.keywords import JsonMapping, OptionError
from edge_runtime.options import Options
from edge_runtime.results import Piece
from edge_runtime.text.sandbox import sandbox
from sqs_core.errors import SchemaError

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class ToolSchema(NamedTuple):
    parameters: JsonMapping
    is_held: bool  # Whether a call must fit them.


def must_call(options: Options) -> bool:
    return options.tool_choice not in ("auto", "none")


def tool_schemas(options: Options) -> dict[str, ToolSchema]:
    """Each tool that may be called, by its name."""
    functions = [tool["function"] for tool in options.tools if options.tool_choice != "none"]
    if isinstance(options.tool_choice, Mapping):
        functions = [each for each in functions if each["name"] == options.tool_choice["function"]["name"]]
    if must_call(options) and not functions:
        raise OptionError("tool_choice", "tool_choice asks for a tool that is not in tools")
    holds_all = must_call(options) or options.json_schema is not None
    return {
        each["name"]: ToolSchema(each.get("parameters") or _NO_PARAMETERS, holds_all or bool(each.get("strict")))
        for each in functions
    }


async def check_piece(piece: Piece, options: Options) -> None:
    """Raises SchemaError for a held call or a finished answer that breaks what its grammar left out."""
    for call in piece.tool_calls:
        if (tool := tool_schemas(options)[call.name]).is_held:
            await _check(f"the call of {call.name!r}", tool.parameters, json.loads(call.arguments))
    if piece.result and piece.result.finish_reason == "stop" and options.json_schema is not None:
        try:
            value = json.loads(piece.result.text)
        except (RecursionError, ValueError) as error:
            if options.stop:  # One of them has cut it short.
                return
            raise SchemaError(f"the answer cannot be read as JSON: {error}") from None
        await _check("the answer", options.json_schema, value)


async def _check(what: str, schema: JsonMapping, value: Any) -> None:
    if place := await asyncio.to_thread(sandbox.run, "check", schema, value):
        raise SchemaError(f"{what} breaks its schema at {place!r}: ask again, or give that rule in the prompt")
