"""python with_anthropic.py create|stream TASK"""

import sys
from pathlib import Path

from anthropic import Anthropic, beta_tool


@beta_tool
def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


request = {"model": "local", "max_tokens": 1024, "messages": [{"role": "user", "content": sys.argv[2]}]}
runner = Anthropic().beta.messages.tool_runner(**request, tools=[read], stream=sys.argv[1] == "stream")
print(runner.until_done().content[-1].text)
