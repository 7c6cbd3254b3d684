"""The rows of a comparison. Each has a name, which stands for a scheme and for who drafts."""

from typing import NamedTuple

BASELINE = "cloud"
NO_DRAFT = "auto, no draft"
SERVER_DRAFT = "auto, server draft"
BOTH_DRAFTS = "auto, both drafts"
CHAIN = "greedy chain of "  # A length follows.


class Contender(NamedTuple):
    scheme: str
    edge_drafts: bool = False
    server_drafts: bool = False
    chain: int = 0  # Run the verifier's draft the usual way, as a greedy chain of this length.

    @classmethod
    def named(cls, name: str) -> "Contender":
        """Any name but those above is a scheme's own, with the edge's draft."""
        if name.startswith(CHAIN):
            return cls("auto", server_drafts=True, chain=int(name.removeprefix(CHAIN)))
        return _NAMED.get(name, cls(name, edge_drafts=True))


_NAMED = {
    BASELINE: Contender("cloud"),
    NO_DRAFT: Contender("auto"),
    SERVER_DRAFT: Contender("auto", server_drafts=True),
    BOTH_DRAFTS: Contender("auto", edge_drafts=True, server_drafts=True),
}
