"""The source of hints that docs/extending.md shows, as a file of its own beside the real verifier."""

import re
import runpy
from collections import Counter

import pytest

from cloud_verifier.engine.hints.sources import VERIFIER_SOURCES
from parts import tiny
from parts.peers import verifier
from parts.running import ROOT
from parts.tables import scripted
from parts.verifiers import table_backend
from sqs_core.wire.messages import Source


@pytest.fixture
def counting(tmp_path):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n([^`]*class CountingHints[^`]*)```", page)
    (path := tmp_path / "counting.py").write_text(code, encoding="utf-8")
    return runpy.run_path(str(path))["CountingHints"]


def answer(pair, sources, **changes):
    """Of a target that counts upwards, and so never repeats a token."""
    with verifier(table_backend(pair, scripted(tiny.SIZE, range(10, 70))), sources) as site:
        passes = site.connect().passes(site.open(60, cloud_hints=True, **changes))
    tokens = [token for message in passes for token in message.tokens]
    return tokens, Counter(source for message in passes for source in message.sources)


def test_a_source_in_one_file_earns_tokens_and_changes_none(pair, counting):
    tokens, earned = answer(pair, VERIFIER_SOURCES, full_stats=True)
    assert tokens == list(range(10, 70)) and earned.total() < 10  # A runner-up may come next, by chance.
    same, earned = answer(pair, (*VERIFIER_SOURCES, counting), full_stats=True)
    assert same == tokens and earned[Source.OTHER] > 30


def test_an_edge_that_knows_only_the_older_sources_is_sent_one_of_those(pair, counting):
    assert set(answer(pair, [counting])[1]) == {Source.ROWS}
