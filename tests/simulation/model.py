"""The simulation's fake model. A slot's value stands for all that its real keys and values would depend on."""

from dataclasses import dataclass, field

from omni_backend.config.params import TextParams
from omni_backend.config.roles import Role
from omni_backend.kv.rows import RowSpec, Span
from omni_backend.messages import Picture, Progress, Token
from omni_backend.scheduler.request import Job
from omni_backend.worker.result import Result


def rows_of(query):
    """A prompt's rows are parted by commas. A digit is a token, and a letter is an image of three."""
    rows = []
    for text in query.prompt.split(","):
        tokens, spans = [], []
        for character in text:
            if character.isalpha():
                spans.append(Span(len(tokens), len(tokens) + 3, character.encode()))
            tokens += [0] * 3 if character.isalpha() else [int(character)]
        rows.append(RowSpec(tuple(tokens), tuple(spans), query.params.cache_salt))
    return tuple(rows)


def slot_values(spec, tokens):
    images = {at: span.digest[0] for span in spec.spans for at in range(span.start, span.end)}
    values, value = [], len(spec.salt)
    for at, token in enumerate(tokens):
        value = hash((value, token, images.get(at, 0)))
        values.append(value)
    return values


def next_token(value, seed, index):
    return hash((value, seed, index)) % 3


def picture_of(rows_of_values, seed, index):
    return str(hash((*map(tuple, rows_of_values), seed, index))).encode()


def expected(query, index):
    """What an undisturbed run gives."""
    rows = rows_of(query)
    if not isinstance(query.params, TextParams):
        return [picture_of([slot_values(row, row.tokens) for row in rows], query.seed, index)]
    tokens = list(rows[0].tokens)
    for _ in range(query.params.max_tokens):
        tokens.append(next_token(slot_values(rows[0], tokens)[-1], query.seed, index))
    return tokens[len(rows[0].tokens) :]


@dataclass
class Task:
    add: object
    role: Role
    rows: tuple
    written: list = field(default_factory=list)  # in this attempt
    steps: int = 0

    @classmethod
    def prepare(cls, add, role):
        params, rows = add.query.params, add.rows or rows_of(add.query)
        if not add.rows and add.delivered:
            rows = (RowSpec(rows[0].tokens + add.delivered, rows[0].spans, rows[0].salt),)
        if role is Role.DENOISE:
            job = Job(
                rows,
                tuple(len(row.tokens) for row in rows),
                step_tokens=params.height,
                steps=params.num_inference_steps,
                batch_key=params.output_format,
            )
        elif role is Role.PREFILL:
            job = Job(rows)
        else:
            imported = (len(rows[0].tokens) - 1,) if role is Role.DECODE else None
            job = Job(rows, imported, params.max_tokens - len(add.delivered))
        return job, cls(add, role, rows)

    def run(self, work, memory, size):
        seen = []
        for piece in work.pieces:
            spec, end = self.rows[piece.row], piece.start + len(piece.tokens)
            tokens = [*spec.tokens, *self.written]
            right = slot_values(spec, tokens[:end])
            assert list(piece.tokens) == tokens[piece.start : end]
            assert not spec.span_around(piece.start) and not spec.span_around(end), "a step cut an image in two"
            for at in range(piece.start, end):
                memory[piece.pages[at // size]][at % size] = right[at]
            seen.append([memory[piece.pages[at // size]][at % size] for at in range(end)])
            assert seen[-1] == right, "a request read what its producer did not write"
        if not work.catches_up:
            return Result()
        query, index = self.add.query, self.add.index
        if self.role is Role.PREFILL:
            return Result(done=True)
        if self.role is Role.DENOISE:
            self.steps += 1
            done = self.steps == query.params.num_inference_steps
            return Result(
                done=done, output=Picture(picture_of(seen, query.seed, index)) if done else Progress(self.steps, 0)
            )
        token = next_token(seen[0][-1], query.seed, index)
        self.written.append(token)
        return Result(
            token, len(self.add.delivered) + len(self.written) == query.params.max_tokens, Token(token, "", 0)
        )
