"""Runs in vLLM's engine core, so that a pass can enter a pipeline before the last one has left it.

The core makes one call to its workers at a time. But when a call returns a future, it goes on, and answers later.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any


def pipelined(base: Any, config: Any) -> Any:
    """Build an executor of the class `base`, whichever vLLM chose, with passes that do not block."""
    collector = ThreadPoolExecutor(1, "replies")  # vLLM's futures end only when they are waited for, and in order.

    class Pipelined(base):  # type: ignore[misc]
        def collective_rpc(self, method: Any, *arguments: Any, **options: Any) -> Any:
            if method != "run_pass":
                return super().collective_rpc(method, *arguments, **options)
            return collector.submit(super().collective_rpc(method, *arguments, **options, non_block=True).result)

    return Pipelined(config)
