"""A process that does `MaskJob`s. Pickles come and go on its standard streams, and it ends with its input.

First come the tokenizer, the vocabulary and a job's time limit, and None goes back when it is ready. Then each job
is answered by a `MaskedTree` or a reason, with the seconds that it took. A number names a request to forget.
"""

import faulthandler
import pickle
import signal
import sys
import time
from contextlib import suppress

from cloud_verifier.engine.masks import MaskedTree, Masker
from sqs_core.errors import InputError

_MEMORY_BYTES = 4 << 30


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _serve() -> None:
    tokenizer_json, vocabulary, limit_s = pickle.load(sys.stdin.buffer)
    masker = None
    with suppress(InputError):  # Each job then meets the same error, and reports it.
        masker = Masker(tokenizer_json, vocabulary)
    _send(None)
    while True:
        if isinstance(job := pickle.load(sys.stdin.buffer), int):
            if masker:
                masker.forget(job)
            continue
        started = time.process_time()
        faulthandler.dump_traceback_later(limit_s, exit=True)  # Its timer works while native code holds the GIL.
        result: MaskedTree | str
        try:
            masker = masker or Masker(tokenizer_json, vocabulary)
            result = masker.run(job)
        except InputError as error:
            result = str(error)
        faulthandler.cancel_dump_traceback_later()
        _send((result, time.process_time() - started))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they are for the verifier, which drains.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        from resource import RLIMIT_CORE, RLIMIT_DATA, getrlimit, setrlimit

        for kind, limit in ((RLIMIT_CORE, 0), (RLIMIT_DATA, _MEMORY_BYTES)):
            with suppress(ValueError, OSError):  # macOS refuses a limit on memory.
                setrlimit(kind, (limit, getrlimit(kind)[1]))
    with suppress(EOFError, OSError):
        _serve()
