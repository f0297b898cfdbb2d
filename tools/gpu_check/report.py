"""Writes the report in Markdown. The file is rewritten whenever a part starts or ends, in case the host is lost."""

from collections.abc import Sequence
from pathlib import Path

MAX_QUOTED_LINES = 60


class Report:
    def __init__(self, path: Path, machine: str, parts: Sequence[str]) -> None:
        self._path = path
        self._machine = machine
        self._results = dict.fromkeys(parts, "not run yet")
        self._seconds: dict[str, str] = {}
        self._sections: list[str] = []
        self._write()

    def start(self, part: str) -> None:
        self._results[part] = "running"
        self._write()

    def finish(self, part: str, result: str, seconds: float | None = None, details: str = "") -> None:
        self._results[part] = result
        if seconds is not None:
            self._seconds[part] = f"{seconds:.0f}"
            self._sections.append(f"## {part}: {result}\n\n{details}")
        print(f"{part}: {result}", flush=True)
        self._write()

    def _write(self) -> None:
        rows = [(part, result, self._seconds.get(part, "")) for part, result in self._results.items()]
        summary = table(("Part", "Result", "Seconds"), rows)
        self._path.write_text("\n\n".join(["# GPU report", self._machine, summary, *self._sections]) + "\n")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        single_lines = [" ".join(cell.split()) for cell in escaped]
        return f"| {' | '.join(single_lines)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def quoted(output: str) -> str:
    """Returns the end of a program's output as a code block."""
    lines = output.strip().splitlines()[-MAX_QUOTED_LINES:]
    return "\n".join(f"    {line}" for line in lines)
