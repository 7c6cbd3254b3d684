"""The APIs that the endpoint speaks. For each route, a `Body` reads the request and a `Reply` writes the answer."""

from typing import Any

from edge_runtime.endpoint.bodies import Body
from edge_runtime.endpoint.dialects import chat, completions, responses
from edge_runtime.endpoint.replies import Reply

DIALECTS: dict[str, tuple[type[Body], type[Reply[Any]]]] = {
    "/v1/chat/completions": (chat.ChatBody, chat.ChatReply),
    "/v1/completions": (completions.CompletionBody, completions.CompletionReply),
    "/v1/responses": (responses.ResponsesBody, responses.ResponsesReply),
}
