"""The simulation's fake model. A slot's value stands for all that its real keys and values would depend on."""

from dataclasses import dataclass, field

from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.config.roles import Role
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.messages import AudioOutput, ImageOutput, Progress, TextOutput
from omni_backend.scheduler.request import RequestSpec

TENSOR_ROLES = Role.ENCODE, Role.DIFFUSE, Role.RENDER


def rows_of(query):
    """A prompt's rows are parted by commas. A digit is a token, and a payload is an image of three."""
    seqs = []
    for text in query.prompt.split(","):
        tokens = []
        spans = []
        for character in text:
            if character.isalpha():
                spans.append(Span(len(tokens), len(tokens) + 3, character.encode()))
            tokens += [0] * 3 if character.isalpha() else [int(character)]
        seqs.append(SequenceSpec(tuple(tokens), tuple(spans), query.params.cache_salt))
    return tuple(seqs)


def slot_values(spec, tokens):
    images = {at: span.digest[0] for span in spec.spans for at in range(span.start, span.end)}
    values = []
    value = len(spec.salt)
    for at, token in enumerate(tokens):
        value = hash((value, token, images.get(at, 0)))
        values.append(value)
    return values


def next_token(value, seed, index):
    return hash((value, seed, index)) % 3


def picture_of(rows_of_values, seed, index):
    return str(hash((*map(tuple, rows_of_values), seed, index))).encode()


def is_finished(query, written):
    """A picture writes if it thinks. A stop string, or else a thought, ends at a 2, which no scheduler can foresee."""
    stops = getattr(query.params, "stop", True)
    return len(written) == (query.params.max_tokens or 0) or bool(stops and written[-1:] == [2])


def is_read_aloud(query):
    """Its text goes straight to a voice. The query's `voice` says so, and its `prompt` keeps the whole text."""
    return query.is_verbatim and query.params.voice in ("speak", "synthesize")


def expected(query, index):
    """What an undisturbed run gives."""
    if is_read_aloud(query):
        return []
    seqs = rows_of(query)
    tokens = list(seqs[0].tokens)
    while not is_finished(query, tokens[len(seqs[0].tokens) :]):
        tokens.append(next_token(slot_values(seqs[0], tokens)[-1], query.seed, index))
    written = tokens[len(seqs[0].tokens) :]
    if isinstance(query.params, TextParams):
        return written
    return [*written, picture_of([slot_values(seq, seq.tokens) for seq in after(seqs, written)], query.seed, index)]


def after(seqs, written):
    return SequenceSpec((*seqs[0].tokens, *written), seqs[0].spans, seqs[0].salt), *seqs[1:]


def expected_sounds(query, index, talks):
    """Every token but 0 is a chunk. A talker writes two codes after each, and stops at max_audio_tokens."""
    if not isinstance(query.params, SpeechParams):
        return []
    if is_read_aloud(query):
        return sounds_of_text(query, index)
    spoken = [token for token in expected(query, index) if token]
    if not talks:
        return [b"%d" % token for token in spoken]
    return talker_codes(spoken, query, index)


def sounds_of_text(query, index):
    """Each character gives one sound. A synthesizer's depends on all before it, and it stops at max_audio_tokens."""
    if query.params.voice == "speak":
        return [character.encode() for character in query.prompt]
    seq = [0]
    for character in query.prompt[: query.params.max_audio_tokens]:
        seq.append(next_token((slot_values(SequenceSpec(()), seq)[-1], int(character)), query.seed, index))
    return [b"%d" % code for code in seq[1:]]


def talker_codes(spoken, query, index):
    seq = []
    codes = []
    for token in spoken:
        seq.append(token)
        for _ in range(2):
            codes.append(next_token(slot_values(SequenceSpec(()), seq)[-1], query.seed, index))
            seq.append(codes[-1])
    return [b"%d" % code for code in codes[: query.params.max_audio_tokens]]


@dataclass
class Voice:
    """Takes chunks, and has no pages."""

    skip: int
    fresh: bytes = b""
    ended: bool = False
    spare_input = False

    @property
    def needs_input(self):
        return not (self.fresh or self.ended)

    def feed(self, data, last):
        assert self.needs_input and (data or last)
        self.fresh = b"" if self.skip else data
        self.ended = last
        self.skip -= bool(self.skip and data)
        return ()

    def run(self, scheduled, memory, layout):
        assert not self.needs_input
        fresh = self.fresh
        self.fresh = b""
        return Result(done=self.ended, output=AudioOutput(fresh, 10) if fresh else None)


@dataclass
class Talker:
    """Its row grows with each chunk."""

    add: object
    seq: list = field(default_factory=list)
    owed: int = 0
    made: int = 0
    ended: bool = False

    @property
    def needs_input(self):
        return not (self.owed or self.ended)

    @property
    def spare_input(self):
        return self.owed > 1 or self.ended

    def feed(self, data, last):
        assert self.needs_input and (data or last)
        tokens = [int(data)] if data else []
        if not (tokens or self.seq):
            tokens = [0]
        self.seq += tokens
        self.owed = 2 if data else 0
        self.ended = last
        return tokens

    def run(self, scheduled, memory, layout):
        assert not self.needs_input
        values = compute(scheduled.seqs[0], SequenceSpec(()), self.seq, memory, layout)
        if not scheduled.catches_up:
            return Result()
        if not self.owed:
            return Result(done=True)
        self.seq.append(code := next_token(values[-1], self.add.query.seed, self.add.index))
        self.owed = self.owed - 1
        self.made = self.made + 1
        done = (self.ended and not self.owed) or self.made == self.add.query.params.max_audio_tokens
        return Result(code, done, chunks=[b"%d" % code])


@dataclass
class Reader:
    """Takes a client's text in segments. With pages it makes codes for the next stage, and without them sounds."""

    add: object
    is_paged: bool
    made: int  # an earlier attempt's codes are made again, and its sounds are not
    text: str = ""
    ended: bool = False
    seq: list = field(default_factory=list)

    @property
    def needs_input(self):
        return len(self.text) <= self.made and not self.ended

    @property
    def spare_input(self):
        return len(self.text) > self.made + 1 or self.ended

    def feed(self, data, last):
        assert self.needs_input and (data or last)
        self.text += data.decode()
        self.ended = last
        assert self.add.query.prompt.startswith(self.text), "text is lost or repeated"
        tokens = [0] if self.is_paged and not self.seq else []
        self.seq += tokens
        return tokens

    def run(self, scheduled, memory, layout):
        assert not self.needs_input
        if self.is_paged:
            values = compute(scheduled.seqs[0], SequenceSpec(()), self.seq, memory, layout)
            if not scheduled.catches_up:
                return Result()
        if self.made == len(self.text):
            return Result(done=True)
        character = self.text[self.made]
        self.made += 1
        if not self.is_paged:
            return Result(output=AudioOutput(character.encode(), 10))
        query = self.add.query
        self.seq.append(code := next_token((values[-1], int(character)), query.seed, self.add.index))
        return Result(code, self.made == query.params.max_audio_tokens, chunks=[b"%d" % code])


@dataclass
class Tensors:
    """They lie in a row of blank tokens. The stage in the middle writes its own over those that it has read."""

    add: object
    role: Role
    steps: int = 0

    def job(self):
        if self.role is Role.ENCODE:
            return RequestSpec((), step_tokens=1, steps=1)
        params = self.add.query.params
        lengths = (len(self.add.seqs[0].tokens),)
        return RequestSpec(self.add.seqs, lengths, step_tokens=params.height, steps=params.num_inference_steps)

    def run(self, scheduled, memory, layout):
        query = self.add.query
        index = self.add.index
        size = layout.block_size
        if self.role is Role.ENCODE:
            (seq,) = rows_of(query)
            values = slot_values(seq, seq.tokens)
            if not scheduled.seqs:
                return Result(then=RequestSpec((SequenceSpec((0,) * len(values)),)))
            if not scheduled.catches_up:
                return Result()
        else:
            values = [
                memory[scheduled.seqs[0].pages[at // size]][at % size] for at in range(len(self.add.seqs[0].tokens))
            ]
            if self.role is Role.RENDER:
                return Result(done=True, output=ImageOutput(picture_of([[x for (x,) in values]], query.seed, index)))
            self.steps = self.steps + 1
            values = [(x,) for x in values]
            if self.steps < query.params.num_inference_steps:
                return Result(output=Progress(self.steps, 0))
        for at, value in enumerate(values):
            memory[scheduled.seqs[0].pages[at // size]][at % size] = value
        return Result(done=True)


def positions_read(scheduled_seq, window):
    first = 0 if window is None else max(scheduled_seq.start + 1 - window, 0)
    return range(first, scheduled_seq.start + len(scheduled_seq.tokens))


def state_pages(scheduled_seq):
    """Returns the pages of the recurrent state that a step reads, and of the one that it writes."""
    pages = list(memoryview(scheduled_seq.states).cast("i"))
    return pages[: len(pages) // 2], pages[len(pages) // 2 :]


def compute(scheduled_seq, spec, tokens, memory, layout):
    end = scheduled_seq.start + len(scheduled_seq.tokens)
    right = slot_values(spec, tokens[:end])
    assert (
        end == len(tokens) if scheduled_seq.pending else list(scheduled_seq.tokens) == tokens[scheduled_seq.start : end]
    )
    assert not spec.span_around(end), "a step ended inside an image"
    size = layout.block_size
    for group, window in enumerate(layout.windows):
        pages = scheduled_seq.pages[group :: len(layout.windows)]
        for at in range(scheduled_seq.start, end):
            memory[pages[at // size]][at % size] = (group, right[at])
        for at in positions_read(scheduled_seq, window):
            seen = memory[pages[at // size]][at % size]
            assert seen == (group, right[at]), "a request read what its producer did not write"
    source, target = state_pages(scheduled_seq)
    if scheduled_seq.start:
        for index, page in enumerate(source):
            assert memory[page] == [("state", index, right[scheduled_seq.start - 1])] * size, "a state is stale"
    for index, page in enumerate(target):
        memory[page] = [("state", index, right[-1])] * size
    return right


@dataclass
class Task:
    add: object
    role: Role
    seqs: tuple
    thinks: bool
    written: list = field(default_factory=list)  # in this attempt
    steps: int = 0

    @classmethod
    def prepare(cls, add, role):
        if role in TENSOR_ROLES:
            return (task := Tensors(add, role)).job(), task
        if add.text_follows and role.paged:
            return RequestSpec((SequenceSpec(()),), grows=True), Reader(add, is_paged=True, made=0)
        if add.text_follows:
            return RequestSpec((), step_tokens=1), Reader(add, is_paged=False, made=len(add.spoken))
        if add.query.is_verbatim and role is Role.GENERATE:
            assert add.query.messages[0].content == add.query.prompt, "a language model needs the whole text"
        if role is Role.TALK:
            return RequestSpec((SequenceSpec(()),), grows=True), Talker(add)
        if not role.paged:
            return RequestSpec((), step_tokens=1), Voice(len(add.spoken))
        params = add.query.params
        seqs = add.seqs or rows_of(add.query)
        thinks = role is Role.PREFILL and getattr(params, "think", False)
        if not add.seqs and (add.delivered or thinks):
            seqs = after(seqs, add.delivered)[:1]
        if role is Role.DENOISE:
            job = RequestSpec(
                seqs,
                tuple(len(seq.tokens) for seq in seqs),
                step_tokens=params.height,
                steps=params.num_inference_steps,
                batch_key=params.output_format,
            )
        elif role is Role.PREFILL and not thinks:
            job = RequestSpec(seqs)
        else:
            imported = (len(seqs[0].tokens) - 1,) if role is Role.DECODE else None
            job = RequestSpec(
                seqs,
                imported,
                0 if is_finished(add.query, list(add.delivered)) else params.max_tokens - len(add.delivered),
            )
        return job, cls(add, role, seqs, thinks)

    def run(self, scheduled, memory, layout):
        specs = [self.seqs[scheduled_seq.index] for scheduled_seq in scheduled.seqs]
        seen = [
            compute(p, s, [*s.tokens, *self.written], memory, layout)
            for p, s in zip(scheduled.seqs, specs, strict=True)
        ]
        if not scheduled.catches_up:
            return Result()
        query = self.add.query
        index = self.add.index
        if self.role is Role.PREFILL and not self.thinks:
            return Result(done=True)
        if self.role is Role.DENOISE:
            self.steps += 1
            done = self.steps == query.params.num_inference_steps
            return Result(
                done=done, output=ImageOutput(picture_of(seen, query.seed, index)) if done else Progress(self.steps, 0)
            )
        unspoken = [] if self.written else list(self.add.delivered)
        output = None
        token = next_token(seen[0][-1], query.seed, index)
        if not is_finished(query, list(self.add.delivered)):
            self.written.append(token)
            unspoken = [*unspoken, token]
            output = TextOutput([token], "", 0)
        done = is_finished(query, [*self.add.delivered, *self.written])
        if done and self.thinks:
            self.seqs = after(rows_of(query), [*self.add.delivered, *self.written])
            self.written = []
            self.thinks = False
            return Result(token, False, output, then=RequestSpec(self.seqs))
        return Result(token, done, output, chunks=[b"%d" % each if each else b"" for each in unspoken])
