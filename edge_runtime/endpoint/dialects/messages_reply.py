"""The reply of POST /v1/messages."""

import json
from dataclasses import dataclass, field

from edge_runtime.endpoint.bodies import JsonObject
from edge_runtime.endpoint.dialects.blocks import BlockKind, BlockReply
from edge_runtime.endpoint.dialects.messages import MessagesBody
from edge_runtime.endpoint.errors import ErrorReply
from edge_runtime.endpoint.replies import CallFragment
from edge_runtime.text.prompt import PromptTooLongError

_DELTAS = {  # The type of each block's deltas, and their field.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # Clients send back only the thinking that has one.


@dataclass
class MessagesReply(BlockReply[MessagesBody]):
    spoils_cut_calls = False  # Anthropic's packages would raise, and their callers never see the stop_reason.

    _block: JsonObject = field(default_factory=dict)  # The one that is being written, as it began.

    def whole(self) -> JsonObject:
        return self._message() | self._stop() | self.stats_fields()

    def end(self) -> str:
        self._send("message_delta", delta=self._stop(), usage=self._usage(), sqs=self.stats_fields()["sqs"])
        self._send("message_stop")
        return self._take_events()

    def fail(self, error: ErrorReply) -> str:
        self._send("error", error=self.error_body(error)["error"])
        return self._take_events()

    @staticmethod
    def error_body(error: ErrorReply) -> JsonObject:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        message = error.message
        if isinstance(cause := error.cause, PromptTooLongError):  # On these words Claude Code compacts, and goes on.
            message = f"prompt is too long: {cause.length} tokens > {cause.limit} maximum"
        # On this code Anthropic's packages send the whole conversation instead.
        details = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def _message(self) -> JsonObject:
        head = {"id": f"msg_{self.record.id}", "type": "message", "role": "assistant", "model": self.model()}
        return head | {"content": self._blocks, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self) -> JsonObject:
        result = self.choices[0].result
        reason = "stop_sequence" if result.stop_string in (self.body.stop_sequences or ()) else "end_turn"
        if result.finish_reason == "tool_calls":
            reason = "tool_use"
        elif result.finish_reason == "length":
            is_at_limit = result.stats.tokens == self.options.get("max_tokens")
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> JsonObject:
        (choice,) = self.choices
        stats = choice.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,  # Here, unlike OpenAI's, the counts add up.
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.tokens,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        }

    def _start(self) -> None:
        self._send("message_start", message=self._message())

    def _ping(self) -> None:
        self._send("ping")

    def _open(self, kind: BlockKind, call: CallFragment | None) -> None:
        if call:
            self._block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        elif kind == "text":
            self._block = {"type": "text", "text": ""}
        else:
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        self._send("content_block_start", index=len(self._blocks), content_block=self._block)

    def _extend(self, kind: BlockKind, text: str) -> None:
        self._delta(*_DELTAS[kind], text)

    def _close(self, kind: BlockKind, text: str, is_complete: bool) -> JsonObject:
        block = self._block | ({"input": json.loads(text)} if kind == "call" else {_DELTAS[kind][1]: text})
        if kind == "reasoning":
            block["signature"] = _SIGNATURE
            self._delta("signature_delta", "signature", _SIGNATURE)
        self._send("content_block_stop", index=len(self._blocks))
        return block

    def _delta(self, kind: str, name: str, text: str) -> None:
        self._send("content_block_delta", index=len(self._blocks), delta={"type": kind, name: text})
