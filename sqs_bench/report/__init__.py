"""What every benchmark writes: results.json, one self-contained report.html, and its plots as SVG."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click
from jinja2 import Environment, PackageLoader

from sqs_bench import machine
from sqs_core.plumbing.terminal import note, printable


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Sequence[Mapping[str, str]] = ()  # Rows, each with the same headings.
    plots: Mapping[str, bytes] = field(default_factory=dict)  # SVG, by file name.
    folded: bool = False  # Left out of the terminal, and closed in the page.


@dataclass(frozen=True)
class BenchmarkReport:
    title: str
    facts: Mapping[str, str]
    sections: Sequence[Section]
    data: Mapping[str, Any]
    advice: str = ""

    def write(self, folder: Path, command: str) -> None:
        facts = {"command": command, "machine": machine.describe(), **self.facts}
        results = {"facts": facts, "advice": self.advice, **self.data}
        (folder / "results.json").write_text(json.dumps(results, indent=1, default=asdict), encoding="utf-8")
        environment = Environment(loader=PackageLoader("sqs_bench", "report"), autoescape=True)
        environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
        page = environment.get_template("page.html").render(report=self, facts=facts)
        (folder / "report.html").write_text(page, encoding="utf-8")
        for section in self.sections:
            for name, plot in section.plots.items():
                (folder / f"{name}.svg").write_bytes(plot)
            if section.table and not section.folded:
                click.echo(printable(f"\n{section.title}\n\n{markdown(section.table)}"))
        for role in ("draft", "target", "model"):
            if role in facts:
                note(f"The {role} was {facts[role]}")
        note(f"Wrote {folder / 'report.html'} and results.json")
        if self.advice:
            click.echo(printable(f"\n{self.advice}"))


def markdown(table: Sequence[Mapping[str, str]]) -> str:
    widths = {heading: max(len(heading), *(len(row[heading]) for row in table)) for heading in table[0]}
    rows = [
        {heading: heading for heading in widths},
        {heading: "-" * width for heading, width in widths.items()},
        *table,
    ]
    return "\n".join(
        f"| {' | '.join(row[heading].ljust(width) for heading, width in widths.items())} |" for row in rows
    )
