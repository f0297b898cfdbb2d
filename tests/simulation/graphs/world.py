"""Runs a blueprint's pipeline file through the real parser, router, flow and responses, and checks every request."""

import base64
import json
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.request_parser import RequestParser
from omni_backend.errors import RequestError
from omni_backend.media.wav import read_wav
from omni_backend.messages import Abort, Add, Failed, Handoff, Output, Progress
from omni_backend.pipeline.responses import ResponseBuilder
from tests.simulation.graphs.oracle import Oracle
from tests.simulation.graphs.stages import FunctionStage, ModelStage
from tests.simulation.world import Call, World


class GraphCall(Call):
    """A client. It also follows which of its stages have finished, from the events that reach the router."""

    def __init__(self, world, query, asked):
        super().__init__(world, query)
        self.asked = asked
        self.needed = world.oracle.needed(asked) - world.oracle.skipped(asked)
        self.error = None
        self.responses = []
        self.attempts = set()  # the replicas and ids that have got an Add, and have not ended it
        self.finished = set()  # by stage and index
        self.draws = defaultdict(int)  # by stage and index
        self.has_started_over = False
        self._shared_outputs = {"transcript"} & world.oracle.main_outputs
        self._builder = ResponseBuilder(query)

    def start_over(self):
        assert not self.query.stream, "a client cannot take back what it has had"
        self._builder = ResponseBuilder(self.query)

    def output(self, index, stage, payload, last):
        assert self.outcome is None, "an output came after the end"
        if not (isinstance(payload, Progress) and payload.preview is None):
            self._check_gates()
            self.world.seen["previews"] += isinstance(payload, Progress)
        if response := self._builder.add(index, stage, payload, last):
            self.responses.append(response)

    def finish(self, stats):
        self._end("completed")
        self._check_gates()
        assert not self.asked.fates, "a function's failure was overlooked"
        assert stats.keys() == self.needed, "other stages ran than those that were needed"
        self.responses.append(self._builder.finish(stats, None))
        for index in range(self.asked.n):
            assert self._received(index) == self._expected(index), "a wrong answer"
        if self._shared_outputs:
            self._check_transcript()

    def fail(self, error):
        self._end(error.message)
        self.error = error
        if any(part.is_random for part in self.world.blueprint.parts):  # A call that never ended has no known draw.
            return
        for index in range(self.asked.n):
            expected = self._expected(index)
            for name, value in self._received(index).items():
                assert expected[name].startswith(value), "a wrong part of an answer"

    def _end(self, outcome):
        super()._end(outcome)
        assert not self.attempts, "a branch goes on after its request has ended"

    def _check_gates(self):
        for gate in self.world.blueprint.gates:
            for index in range(self.asked.n):
                has_passed = (gate, index) in self.finished and (gate, index) not in self.asked.fates
                assert has_passed, "something got past a gate"

    def _expected(self, index):
        outputs = self.world.oracle.evaluate(self.asked, index, self.draws)
        return {name: value for name, value in outputs.items() if name not in self._shared_outputs}

    def _received(self, index):
        """Joins the responses' elements for one of the `n` outputs. It leaves out the empty ones."""
        outputs = self.world.oracle.outputs
        received = {}
        for response in self.responses:
            for name in response.keys() - {"stats", "progress", "transcript_delta"} - self._shared_outputs:
                type_name = outputs[name].type if name in outputs else "text"
                if value := _decoded(type_name, response[name][index]):
                    received[name] = received[name] + value if name in received else value
        return received

    def _check_transcript(self):
        """A speech pipeline gives one transcript, from any of the `n` outputs, and without the text that was typed."""
        transcripts = [response["transcript"][0].decode() for response in self.responses if "transcript" in response]
        outputs = [self.world.oracle.evaluate(self.asked, index, self.draws) for index in range(self.asked.n)]
        allowed = [each["transcript"].split()[:1] if "transcript" in each else [] for each in outputs]
        # A stream that starts over keeps the transcript that it has sent, whose audio may have been random.
        assert transcripts in allowed or (self.asked.stream and self.has_started_over), "a wrong transcript"
        deltas = [each["transcript_delta"][0].decode() for each in self.responses if "transcript_delta" in each]
        gets_deltas = self.asked.stream and self.asked.others.get("transcribe")
        assert "".join(deltas) == (transcripts[0] if gets_deltas else ""), "wrong parts of a transcript"

    def check_started(self):
        """Checks that every chain whose inputs are there has been started."""
        world = self.world
        running = set()
        for stage_request in self.request.stage_requests:
            running.update((world.names[stage], stage_request.run.output_index) for stage in stage_request.run.stages)
        for part in world.blueprint.parts:
            for index in range(self.asked.n):
                stages = [stage for stage in part.stages if stage in self.needed]
                if not stages or (stages[-1], index) in self.finished | running:
                    continue
                assert self._waits(part, index), "a stage waits although its inputs are there"

    def _waits(self, part, index):
        for given in part.sources.values():
            if given.stage in self.needed and (given.stage, index) not in self.finished:
                return True
        return False


def _decoded(type_name, element):
    match type_name:
        case "text":
            return element.decode()
        case "json":
            return None if json.loads(element) is None else element.decode()
        case "image":
            return base64.b64decode(element)
        case "audio":
            return element and read_wav(base64.b64decode(element))[0]
    return element.tobytes()


class GraphWorld(World):
    def __init__(self, blueprint, seed, max_num_seqs, max_queue_size, **settings):
        room = {"max_num_seqs": max_num_seqs, "max_queue_size": max_queue_size}
        with TemporaryDirectory() as folder:
            path = Path(folder, "pipeline.yaml")
            path.write_text(blueprint.file())
            self.pipeline = pipeline = load_pipeline(str(path), None, [f"{key}={n}" for key, n in room.items()])
        self.graph = graph_of(pipeline)
        self.blueprint = blueprint
        self.oracle = Oracle(blueprint, self.graph)
        self.names = list(pipeline.stages)
        self.draws = {}  # by the id of an attempt: the random number of the call that ended it
        self._parser = RequestParser(pipeline, self.graph, decoupled=True)
        self._by_key = {}
        self._by_attempt = {}
        self._flows = {}
        super().__init__(seed=seed, graph=self.graph, **room, **settings)

    def new_stage(self, index, name, role):
        if role.is_model:
            return ModelStage(self, index, name, role)
        return FunctionStage(self, index, self.blueprint.part_of[name])

    def fate_of(self, add, stage):
        return self._by_key[add.query.id].asked.fates.get((stage, add.index))

    def submit(self, asked):
        query = replace(self._parser.parse(asked.tensors(), ""), id=asked.key)
        call = self._by_key[asked.key] = GraphCall(self, query, asked)
        self.calls.append(call)
        try:
            call.request = self.router.submit(query, call, self.now)
        except RequestError as error:
            call.fail(error)
        else:
            self._flows[call] = call.request.flow
            call.check_started()
        return call

    def send(self, replica_id, command):
        if isinstance(command, Add):
            call = self._by_key[command.query.id]
            assert call.outcome is None, "a stage got a request that had ended"
            assert self.names[replica_id.stage] in call.needed, "a stage got a request that did not need it"
            call.attempts.add((replica_id, command.id))
            self._by_attempt[command.id] = call, command.index
        elif isinstance(command, Abort):
            self._by_attempt[command.id][0].attempts.discard((replica_id, command.id))
        super().send(replica_id, command)

    def on_event(self, replica_id, event):
        call, index = self._by_attempt[event.id]
        self._note_start_over(call)
        is_last_output = isinstance(event, Output) and event.stats is not None
        if (is_last_output or isinstance(event, Handoff | Failed)) and (replica_id, event.id) in call.attempts:
            call.attempts.remove((replica_id, event.id))
            if is_last_output:
                call.finished.add((self.names[replica_id.stage], index))
                call.draws[self.names[replica_id.stage], index] = self.draws.get(event.id, 0)
        super().on_event(replica_id, event)
        if call.outcome is None:
            self._note_start_over(call)
            call.check_started()

    def _note_start_over(self, call):
        """A request that starts over has a new flow, and must pass its gates again."""
        if self._flows[call] is not call.request.flow:
            self._flows[call] = call.request.flow
            call.finished.clear()
            call.has_started_over = True
            self.seen["started over on a new checkpoint"] += 1

    def disconnect(self, index, died):
        for call in self.calls:
            call.attempts = {attempt for attempt in call.attempts if attempt[0] != self.replica_ids[index]}
        super().disconnect(index, died)

    def kill_worker(self, index):
        stage = self.stages[index]
        if isinstance(stage, FunctionStage):
            stage.later(0, stage.crash_worker)
        else:
            self.kill(index)

    def lose(self, index, seconds):
        """Kills a replica, and tells the router that it is not expected back. It comes back after `seconds`."""
        if not self.stages[index].alive:
            return
        self.stages[index].alive = False
        self._notice(index, down_for=seconds)
        stage = self.replica_ids[index].stage
        self.router.stage_gone(self.replica_ids[index], "is gone")
        if not self.router._stages[stage].gone:
            return
        name = self.names[stage]
        for call in self.calls:
            if call.outcome:
                continue
            self._note_start_over(call)
            is_done = all((name, each) in call.finished for each in range(call.asked.n))
            is_on_a_draining_replica = any(replica_id.stage == stage for replica_id, _ in call.attempts)
            if name in call.needed and name == self.blueprint.part_of[name].stages[-1]:
                assert is_done or is_on_a_draining_replica, "a request waits for a stage that is gone"
