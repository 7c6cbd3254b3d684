"""The sources of hints, one in each file."""

from cloud_verifier.engine.hints.source import HintSource
from cloud_verifier.engine.hints.sources.history import HistoryHints
from cloud_verifier.engine.hints.sources.prediction import PredictionHints
from cloud_verifier.engine.hints.sources.rows import RowHints
from cloud_verifier.engine.hints.sources.text import TextHints

# Those that join the edge's own if a request allows it. Strong evidence comes first, as it spares the search for weak.
VERIFIER_SOURCES: tuple[type[HintSource], ...] = (PredictionHints, TextHints, HistoryHints, RowHints)
