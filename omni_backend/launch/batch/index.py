"""Keeps a batch's requests, and where their results are, in a temporary database. Memory so stays flat."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec

from omni_backend.errors import shown
from omni_backend.launch.batch.input_file import BadLine, bad_line
from omni_backend.launch.batch.lines import Request

Span = tuple[int, int]  # the offset and the length of a line in the output file

# Each `line` is a line's number in the input file. A `custom_id` is stored as JSON, since it may be a number.
_TABLES = """
    CREATE TABLE requests (line INTEGER PRIMARY KEY, digest TEXT UNIQUE, custom_id TEXT UNIQUE, url TEXT, body BLOB);
    CREATE INDEX requests_by_url ON requests (url);
    CREATE TABLE bad_lines (line INTEGER PRIMARY KEY, content BLOB);
    CREATE TABLE results (line INTEGER PRIMARY KEY, offset INTEGER, length INTEGER);
"""
_UNFINISHED = "FROM requests WHERE NOT EXISTS (SELECT 1 FROM results WHERE results.line = requests.line)"


class Index:
    def __init__(self) -> None:
        # Without a name, SQLite uses a file that it has already unlinked, so even a killed process leaves nothing.
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)
        self.num_lines = 0
        self.num_requests = 0

    def close(self) -> None:
        self._database.close()

    def add_input(self, items: Iterable[Request | BadLine]) -> None:
        for item in items:
            self.num_lines += 1
            if isinstance(item, BadLine):
                self._add_bad_line(item)
            else:
                self._add_request(item)

    def _add_bad_line(self, bad: BadLine) -> None:
        self._database.execute("INSERT INTO bad_lines VALUES (?, ?)", (bad.line, msgspec.json.encode(bad)))

    def _add_request(self, request: Request) -> None:
        earlier = self._line_with(request.custom_id)
        if earlier:
            message = f"custom_id: {shown(request.custom_id)} is already used by line {earlier}"
            bad = bad_line(request.line, request.custom_id, "duplicate_custom_id", message, param="custom_id")
            self._add_bad_line(bad)
            return
        row = (request.line, request.digest, json.dumps(request.custom_id), request.url, request.body)
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", row)
        self.num_requests += 1

    def _line_with(self, custom_id: str | int | None) -> int | None:
        query = "SELECT line FROM requests WHERE custom_id = ?"
        row = self._database.execute(query, (json.dumps(custom_id),)).fetchone()
        return row[0] if row else None

    def bad_lines(self) -> Iterator[BadLine]:
        for (content,) in self._database.execute("SELECT content FROM bad_lines ORDER BY line"):
            bad = msgspec.json.decode(content, type=BadLine)
            if self._line_with(bad.custom_id):  # The error would replace that line's result in a reader's dictionary.
                bad = replace(bad, custom_id=None)
            yield bad

    def line_of(self, digest: str) -> int | None:
        row = self._database.execute("SELECT line FROM requests WHERE digest = ?", (digest,)).fetchone()
        return row[0] if row else None

    def routes(self) -> list[str]:
        return [url for (url,) in self._database.execute("SELECT DISTINCT url FROM requests ORDER BY url")]

    def unfinished(self, url: str) -> Iterator[Request]:
        """Yields a route's requests that have no result, in the order of the input."""
        query = f"SELECT line, digest, custom_id, body {_UNFINISHED} AND url = ? ORDER BY line"
        for line, digest, custom_id, body in self._database.execute(query, (url,)):
            yield Request(line=line, digest=digest, custom_id=json.loads(custom_id), url=url, body=body)

    def set_result(self, line: int, span: Span) -> None:
        self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", (line, *span))

    def num_results(self) -> int:
        return self._database.execute("SELECT COUNT(*) FROM results").fetchone()[0]

    def results(self) -> Iterator[Span]:
        """Yields where each result is, in the order of the input."""
        return self._database.execute("SELECT offset, length FROM results ORDER BY line")

    def pack_results(self) -> None:
        """Notes that the output file now has only the results, in the order of the input."""
        self._database.executescript("""
            CREATE TABLE packed AS SELECT line, SUM(length) OVER (ORDER BY line) - length, length FROM results;
            DELETE FROM results;
            INSERT INTO results SELECT * FROM packed;
            DROP TABLE packed;
        """)
