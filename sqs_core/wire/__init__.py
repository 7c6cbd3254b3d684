"""The wire format: bytes in, frozen values out. docs/protocol.md specifies it."""
