"""What the verifier and the edge's endpoint share as HTTP servers."""
