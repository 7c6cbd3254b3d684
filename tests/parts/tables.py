"""Both state machines, joined on a virtual link, with models that are functions of the text."""

from dataclasses import replace

import numpy as np

from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_bench.simulation.models import TableBackend, TableDraft
from sqs_bench.simulation.run import Simulation
from sqs_core.drafting.foreign import ForeignText
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_TEXT

FAST_DRAFT = Timing(step=0.004, round_trip=0.02, target_pass=0.1, row=0.004)


def opening(size, count=8, prompt=(0,), seed=0, options=None, **changes):
    options = replace(options or Options.given({"temperature": 1, "scheme": "coupled"}), max_tokens=count)
    made = options.opening(Info("table", "", "", MAX_TEXT, "0", Vocabulary(size, "")), prompt)
    return replace(made, **{"request_id": 1, "seed": seed, "repeatable": False, **changes})


def converse(
    draft,
    target,
    size,
    count,
    *,
    seed=0,
    prompt=(0,),
    ends=(),
    timing=FAST_DRAFT,
    tamper=None,
    backend=TableBackend,
    translation=None,
    **settings,
):
    options = Options.given({"temperature": 1, **settings})
    backend = backend(target, Vocabulary(size, "", end_tokens=ends))
    draft = draft if isinstance(draft, TableDraft | None) else TableDraft(draft)
    extra = {"tamper": tamper} if tamper else {}
    made = opening(size, count, prompt, seed, options)
    if translation:
        extra["foreign"] = lambda: ForeignText.read(translation, made, None, draft.context)
    return Simulation(made, options, draft, backend, timing, **extra).run()


def scripted(size, script, prompt_length=1):
    """A model that is all but sure of `script`, over and over."""

    def logits(text):
        row = np.zeros(size)
        row[script[(len(text) - prompt_length) % len(script)]] = 40
        return row

    return logits
