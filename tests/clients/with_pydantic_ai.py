"""python with_pydantic_ai.py PROVIDER TASK"""

import sys
from pathlib import Path

from pydantic_ai import Agent


def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


print(Agent(f"{sys.argv[1]}:local", tools=[read]).run_sync(sys.argv[2]).output)
