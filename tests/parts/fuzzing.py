"""Feeds arbitrary frames to the decoder and the verifier's state machines. `make fuzz` runs it under atheris."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models

from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.masks import Masker
from cloud_verifier.serving.conversation import Conversation, Shared
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.mask_pool import MaskPool
from cloud_verifier.serving.metrics import Metrics
from cloud_verifier.serving.scheduler import Scheduler
from parts.frames import GOLDEN, SIZES, bits
from parts.tables import TableBackend
from sqs_core.errors import InputError
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, is_last, type_of
from sqs_core.wire.errors import Code, ProtocolError

LOGITS = np.where(np.isin(np.arange(SIZES[0]), [5, 17]), 9.0, 0.0)
BACKEND = TableBackend(lambda text: LOGITS, Vocabulary(SIZES[0], "", end_tokens=(999,)), context=64)
TOKENIZER = Tokenizer(models.BPE({str(token): token for token in range(SIZES[0] - 1)}, []))  # Ids spell themselves.
TOKENIZER.decoder = decoders.ByteLevel()
TOKENIZER.add_special_tokens(["<end>"])
MASKER = Masker(TOKENIZER.to_str(), BACKEND.info.vocabulary)
LIMITS = Limits(hint_frames_per_s=8)
METRICS = Metrics()
PASS = b""  # In a script, an empty frame stands for a pass, after which the edge reads all that has come.


def open_frame(mode, **changes):
    return Codec(*SIZES).encode(replace(GOLDEN["MinimalOpen"][0], target=0, mode=mode, resolution=SIZES[1], **changes))


def script(*frames):
    """Each frame has a byte of length before it."""
    return b"".join(bytes([len(frame)]) + frame for frame in frames)


def seeds():
    names = "Draft", "Hints", "Alone", "Cancel", "Prediction"
    draft, hints, alone, cancel, prediction = (bits(GOLDEN[name][1]) for name in names)
    rounds = open_frame(m.Mode.ROUNDS)
    hinted = open_frame(m.Mode.STREAM, cloud_hints=True, scope=9)
    short = open_frame(m.Mode.EITHER, cloud_hints=True, max_length=5)
    masked = {"grammar": 'start: /[56]/ "17" /[0-9]{2,9}/', "logprobs": 2, "cloud_hints": True}
    yield script(rounds, draft, PASS, alone, PASS, hints, PASS, PASS)
    yield script(open_frame(m.Mode.STREAM), hints, PASS, hints, PASS, PASS, PASS)
    yield script(hinted, prediction, PASS, hints, PASS, PASS, cancel, hinted, PASS, PASS, PASS)
    yield script(short, PASS, PASS, hints, cancel, prediction, rounds, draft, PASS, cancel, cancel, PASS)
    yield script(rounds, cancel, hinted, short, prediction, PASS, PASS, rounds, hints, draft, hinted, PASS)
    yield script(open_frame(m.Mode.STREAM, **masked), PASS, hints, PASS, PASS, PASS, PASS)
    yield script(open_frame(m.Mode.ROUNDS, **masked), draft, PASS, alone, PASS, hints, PASS)
    yield script(open_frame(m.Mode.STREAM, grammar="start: other"), PASS, hinted, PASS)
    for _, fields in GOLDEN.values():
        yield script(rounds, PASS, bits(fields), PASS)


SEEDS = [*seeds()]


class SteppedScheduler(Scheduler):
    """Runs a pass when it is told to, with no thread."""

    def __init__(self):
        self.engine = Engine(BACKEND, PassCosts({1: 1, 9: 1.1}), Caches(BACKEND, 2**20, 2), HintMemory(2**20))
        super().__init__(BACKEND, [self.engine], MaskPool("", BACKEND.info.vocabulary, 1), METRICS)

    def new_conversation(self):
        return Conversation(Shared(BACKEND.info, LIMITS, self, METRICS), 0, lambda: None, 0)

    def step(self):
        engine = self.engine
        for request, job in engine.mask_jobs():
            try:
                request.take_masks(MASKER.run(job))
            except InputError as error:
                self.end(request, ProtocolError(Code.INVALID_REQUEST, str(error)))
            MASKER.forget(job.request)
        if plan := engine.plan(0):
            plan.run()
            engine.commit(plan, 1, 0)
            assert not plan.failures
            for request in plan.batch:
                assert len(request.tokens) <= request.opening.max_length and cache_is_sound(request)
        assert len(engine.requests) <= 1
        return engine


def converse(data):
    """Return how many tokens were committed. Any exception is a failure, as is an Open with no last frame, or two."""
    frames = []
    at = 0
    while at < len(data):
        frames.append(data[at + 1 : at + 1 + data[at]])
        at += 1 + data[at]
    for frame in frames:
        for codec in (Codec(*SIZES), Codec(m.MAX_VOCABULARY, 1024)):
            with suppress(ProtocolError):
                assert codec.encode(codec.decode(frame)) == frame

    scheduler = SteppedScheduler()
    conversation = scheduler.new_conversation()
    replies = []
    try:
        for frame in frames:
            if frame:
                conversation.receive(frame, 0)
            else:
                scheduler.step()
                replies += iter(lambda: conversation.next_frame(0), None)
    except ConnectionError:  # Too many Opens were unanswered, so the socket closes.
        conversation.disconnect(0)
    else:
        conversation.fail(ProtocolError(Code.UNAVAILABLE, "the verifier is stopping"), 0)
        replies += iter(lambda: conversation.next_frame(0), None)
        check_replies(replies, sum(type_of(frame) is m.Open for frame in frames))
    assert conversation.idle and not scheduler.step().requests

    assert all(survives(reply) for reply in replies)
    return scheduler.step().totals.tokens


def survives(reply):
    """Whether it decodes to what encodes to it again, with or without log-probabilities."""
    for logprobs in (None, m.MAX_LOGPROBS):
        codec = Codec(*SIZES, logprobs)
        with suppress(ProtocolError):
            return codec.encode(codec.decode(reply)) == reply
    return False


def check_replies(replies, opens):
    """Each answer is a Failure alone, or one Ready and what follows, up to its last frame."""
    starts_answer = True
    for reply in replies:
        assert type_of(reply) in ((m.Ready, m.Failure) if starts_answer else (m.Cached, m.Verdict, m.Tokens, m.Failure))
        starts_answer = is_last(reply)
    assert starts_answer
    last_frames = [reply for reply in replies if is_last(reply)]
    if last_frames and last_frames[-1][:2] == bytes([0x8F, Code.MALFORMED]):  # No frame after a malformed one is read.
        assert len(last_frames) <= opens + 1
    else:
        assert len(last_frames) == opens


def cache_is_sound(request):
    """What the cache really holds agrees with what the request believes."""
    return request.lease is None or request.lease.cache[: request.cached] == request.tokens[: request.cached]


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    (corpus := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup(sys.argv, converse)
    atheris.Fuzz()
