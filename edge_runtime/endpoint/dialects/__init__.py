"""The APIs that the endpoint speaks. For each route, a `Body` reads the request and a `Reply` writes the answer."""

from collections.abc import Callable
from typing import Any

from edge_runtime.endpoint.bodies import Body, JsonObject
from edge_runtime.endpoint.dialects import chat, completions, infill, tokenize
from edge_runtime.endpoint.dialects.messages import MessagesBody
from edge_runtime.endpoint.dialects.messages_reply import MessagesReply
from edge_runtime.endpoint.dialects.responses import ResponsesBody
from edge_runtime.endpoint.dialects.responses_reply import ResponsesReply
from edge_runtime.endpoint.replies import Reply
from sqs_core.wire.info import Info

DIALECTS: dict[str, tuple[type[Body], type[Reply[Any]]]] = {
    "/v1/chat/completions": (chat.ChatBody, chat.ChatReply),
    "/v1/completions": (completions.CompletionBody, completions.CompletionReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/messages": (MessagesBody, MessagesReply),
    "/infill": (infill.InfillBody, infill.InfillReply),
}

# Routes that only encode a prompt. Each has its body, and makes its reply from that and the tokens.
COUNTERS: dict[str, tuple[type[Body], Callable[[Any, list[int], Info], JsonObject]]] = {
    "/v1/messages/count_tokens": (MessagesBody, lambda _, tokens, __: {"input_tokens": len(tokens)}),
    "/tokenize": (tokenize.TokenizeBody, tokenize.reply),
}
