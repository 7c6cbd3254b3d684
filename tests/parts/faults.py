"""What the fault tests need to check requests that are made as users make them: with no seed and no scheme."""

import random
import secrets

from parts.running import process
from sqs_core.wire.codec import Codec
from sqs_core.wire.messages import Open

_SLOW_CLOUD = """
import time
from cloud_verifier.backends import choice
from cloud_verifier.cli import main

def slowed(*arguments, load=choice._load):
    backend = load(*arguments)
    backend.run = lambda batch, run=backend.run: time.sleep(0.01) or run(batch)
    return backend

choice._load = slowed
main()
"""


def slow_cloud_process(model, *flags, python="python", **options):
    """sqs-cloud, with passes that last long enough for a test to act in mid-answer."""
    arguments = "-c", _SLOW_CLOUD, model, *["--port=0"] * ("--port" not in flags), "--threads=1", *flags
    return process(python, *arguments, ready=r"ready url=(\S+)", **options)


class Openings:
    """Watches the `Open`s of this process's edges. Requests that run at once need prompts of different lengths."""

    def __init__(self, monkeypatch):
        self._latest = {}
        encode = Codec.encode

        def watching(codec, message):
            if isinstance(message, Open):
                self._latest[message.prompt_length] = message
            return encode(codec, message)

        monkeypatch.setattr(Codec, "encode", watching)
        # The edge picks the same seeds in every run, so no run meets a rare near tie that rounding could decide.
        monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)

    def undisturbed(self, client, result):
        """What plain streaming gives for the prompt and the noise of `result`, a request on the defaults."""
        opening = self._latest[result.stats.prompt_tokens]
        assert opening.cloud_hints
        prompt = list(opening.tokens[: opening.prompt_length])
        length = opening.max_length - opening.prompt_length
        return client.generate(prompt, scheme="cloud", seed=opening.seed, max_tokens=length, ignore_eos=True)
