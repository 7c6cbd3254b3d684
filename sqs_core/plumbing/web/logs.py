"""One line on standard error for each event. No prompt, token or key is ever logged."""

import json
import logging
import traceback
from datetime import datetime, timezone


class _Formatter(logging.Formatter):
    def __init__(self, package: str, as_json: bool) -> None:
        super().__init__()
        self._package = package
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields |= getattr(record, "fields", {})
        if record.exc_info and record.exc_info[0]:
            fields["exception"] = record.exc_info[0].__name__
            if record.name.startswith(self._package):  # aiohttp's errors quote request lines, keys and all.
                fields["trace"] = "".join(traceback.format_exception(*record.exc_info))
        if self._as_json:
            return json.dumps(fields)
        return " ".join(f"{name}={_value(value)}" for name, value in fields.items())


def _value(value: object) -> str:
    quoted = json.dumps(str(value))
    return quoted if " " in quoted or "\\" in quoted else quoted[1:-1]


def start_logging(package: str, as_json: bool) -> None:
    """Log all of `package`'s events and this one's, and the warnings of anything else."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(package, as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for name in (package, __package__):
        logging.getLogger(name).setLevel(logging.INFO)
