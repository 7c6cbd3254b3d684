"""The reply of POST /v1/responses."""

import time
from dataclasses import dataclass, field

from edge_runtime.endpoint.bodies import JsonObject
from edge_runtime.endpoint.dialects.blocks import BlockKind, BlockReply
from edge_runtime.endpoint.dialects.openai import logprob_entry
from edge_runtime.endpoint.dialects.responses import ResponsesBody, item_id
from edge_runtime.endpoint.errors import ErrorReply
from edge_runtime.endpoint.replies import CallFragment, ChoiceState
from edge_runtime.results import Piece

_ECHOED = {"instructions", "max_output_tokens", "tool_choice", "top_logprobs", "reasoning", "metadata"}
_ECHOED |= {"store", "previous_response_id"}


@dataclass
class ResponsesReply(BlockReply[ResponsesBody]):
    _item: JsonObject = field(default_factory=dict)  # The one that is being written,
    _part: JsonObject = field(default_factory=dict)  # and its one part, unless it is a call.
    _logprobs: list[JsonObject] = field(default_factory=list)  # Of tokens whose text is still held back.
    _outcome: JsonObject = field(default_factory=dict)

    def whole(self) -> JsonObject:
        body = self.body
        form = body.text.format.model_dump(by_alias=True, exclude_none=True) if body.text.format else {"type": "text"}
        return {
            **self._outline(),
            "output": self._blocks,
            **body.model_dump(include=_ECHOED),
            "tools": [tool.model_dump() for tool in body.own_tools],
            **{name: self.options.get(name) for name in ("temperature", "top_p")},
            "text": {"format": form, "verbosity": body.text.verbosity},
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._outcome,
        }

    def events(self, choice: ChoiceState, piece: Piece) -> str:
        if piece.logprob:
            self._logprobs.append(logprob_entry(piece.logprob))
        events = super().events(choice, piece)
        if piece.reasoning or piece.text or choice.fragments:
            self._logprobs = []
        return events

    def end(self) -> str:
        (choice,) = self.choices
        stats = choice.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        ending: JsonObject = {"status": "completed", "completed_at": int(time.time())}
        if choice.result.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        used = {name: stats.sampling[name] for name in ("temperature", "top_p")}
        self._outcome = {"usage": usage, **used, **ending, **self.stats_fields()}
        self.body.keep(response := self.whole())
        self._emit(ending["status"], response=response)
        return self._take_events()

    def fail(self, error: ErrorReply) -> str:
        self._end_block(is_complete=False)
        self._outcome = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        # The event's type has its fields at the top, while the openai client raises only for those under "error".
        fields = {"code": error.code, "message": error.message, "param": error.param, **self.error_body(error)}
        self._send("error", sequence_number=self._event_count, **fields)
        self._emit("failed", response=self.whole())
        return self._take_events()

    def _outline(self) -> JsonObject:
        """The fields that every response must have."""
        return {
            "id": f"resp_{self.record.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model(),
            "status": "in_progress",
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": self.options.get("parallel_tool_calls", True),
        }

    def _start(self) -> None:
        self._emit("created", response=self.whole())
        self._emit("in_progress", response=self.whole())

    def _ping(self) -> None:
        self._emit("in_progress", response=self._outline())  # An agent's tools are too long to send every second.

    def _open(self, kind: BlockKind, call: CallFragment | None) -> None:
        if call:
            named = self.body.function_named(call.name)
            prefix, fields = "fc", {"type": "function_call", "call_id": call.id, **named, "arguments": ""}
        elif kind == "text":
            prefix, fields = "msg", {"type": "message", "role": "assistant", "content": []}
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            prefix, fields = "rs", {"type": "reasoning", "summary": [], "content": []}
            self._part = {"type": "reasoning_text", "text": ""}
        self._item = {"id": item_id(prefix, self.record.id, len(self._blocks)), **fields, "status": "in_progress"}
        self._emit("output_item.added", output_index=len(self._blocks), item=self._item)
        if not call:
            self._emit_of_item("content_part.added", content_index=0, part=self._part)

    def _extend(self, kind: BlockKind, text: str) -> None:
        if kind == "call":
            self._emit_of_item("function_call_arguments.delta", delta=text)
        elif kind == "text":
            self._part["logprobs"] += self._logprobs
            self._emit_of_item("output_text.delta", content_index=0, delta=text, logprobs=self._logprobs)
        else:
            self._emit_of_item("reasoning_text.delta", content_index=0, delta=text)

    def _close(self, kind: BlockKind, text: str, is_complete: bool) -> JsonObject:
        item = self._item | {"status": "completed" if is_complete else "incomplete"}
        if kind == "call":
            item["arguments"] = text
            self._emit_of_item("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part | {"text": text}]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit_of_item(f"{part['type']}.done", content_index=0, **whole)
            self._emit_of_item("content_part.done", content_index=0, part=part)
        self._emit("output_item.done", output_index=len(self._blocks), item=item)
        return item

    def _emit_of_item(self, kind: str, /, **fields: object) -> None:
        self._emit(kind, item_id=self._item["id"], output_index=len(self._blocks), **fields)

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._send(f"response.{kind}", sequence_number=self._event_count, **fields)
