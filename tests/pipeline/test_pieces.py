import queue

from hypothesis import given
from hypothesis import strategies as st

from omni_backend.messages import Abort, Commands, ImageOutput, Output, Reply
from omni_backend.pipeline.pieces import Assembler, call_in_pieces

SIZE = 200


def stage(file, calls):
    def take(call, respond):
        calls.append(call)
        respond(Reply(1, True, [Output("a", ImageOutput(file))]))

    return Assembler(SIZE, take)


def exchange_with(*instances):
    """The last of the `instances` answers once each of the others has had one piece."""
    instances = list(instances)

    def exchange(data):
        answers = queue.SimpleQueue()
        (instances.pop(0) if instances[1:] else instances[0]).receive(data, answers.put)
        answer = answers.get_nowait()
        assert max(len(data), len(answer)) < SIZE + 64 and answers.empty()
        return answer

    return exchange


@given(st.integers(0, 5 * SIZE), st.integers(0, 5 * SIZE))
def test_a_call_and_its_reply_arrive_whole_and_once_and_nothing_is_kept(asked, answered):
    call, file, calls = Commands("caller", 0, [Abort("x" * asked)]), bytes(at % 251 for at in range(answered)), []
    assembler = stage(file, calls)
    assert call_in_pieces(exchange_with(assembler), call, SIZE).events[0].payload.file == file
    assert calls == [call] and not assembler._unfinished


def test_pieces_that_meet_another_model_instance_are_not_joined():
    for asked, answered in ((3 * SIZE, 0), (0, 3 * SIZE)):
        calls = []
        exchange = exchange_with(stage(bytes(answered), []), stage(b"", calls))
        assert not call_in_pieces(exchange, Commands("caller", 0, [Abort("x" * asked)]), SIZE).known
        assert calls == []
