"""What the verifier refuses. /v1/info states these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    connections: int = 2048  # WebSockets open at once.
    requests_per_key: int = 256
    cache_bytes: int = 0  # The cap on KV memory. 0 leaves it to the backend.
    kept_caches: int = 64  # Of requests that have ended, for chats' next turns.
    hint_memory_bytes: int = 256 << 20  # What the cloud's hints keep between requests, for all keys together.
    prompt_tokens: int = 2**31  # Cut to the context once that is known.
    hint_frames_per_s: int = 400  # For each request, with a burst of as many again.
    grammar_s: float = 5  # How long a grammar may take to compile, or to mask the rows of one pass.
    idle_s: float = 120  # How long a request may keep the verifier waiting for a round.
    idle_socket_s: float = 600  # How long a socket is kept with no request.
    heartbeat_s: float = 30  # A silent edge is pinged this often, and has half as long to answer.
    drain_s: float = 30  # How long requests may run on after SIGTERM.
