"""Segments that reach two instances of a public model, during a reload."""

import os
from unittest.mock import Mock

import pytest

from omni_backend.host import rundir
from omni_backend.pipeline import session_store
from omni_backend.pipeline.session_store import FileSessionStore
from omni_backend.pipeline.utterances import Segment, Utterances


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(rundir, "ROOT", tmp_path)
    return rundir.RunDir(os.getpid())


@pytest.fixture
def store(run):
    return FileSessionStore(run, "speech_stream")


@pytest.fixture
def router():
    return Mock()


@pytest.fixture
def old(store, router):
    utterances = Utterances(router, timeout=100)
    utterances.from_newer_instance = store
    return utterances


@pytest.fixture
def new(store):
    utterances = Utterances(Mock(), timeout=100)
    utterances.to_older_instance = store
    return utterances


def test_forwarded_segments_wait_for_those_that_the_old_instance_has_not_read_yet(old, new, router):
    new.add_segment("s", Segment(2, "c", last=False), now=0)
    new.add_segment("s", Segment(3, "d", last=True), now=0)
    old.tick(now=10)
    old.begin("s", Mock(), is_whole=False, now=10)
    old.tick(now=20)
    old.add_segment("s", Segment(1, "b", last=False), now=20)
    old.tick(now=30)
    assert [call.args[1:] for call in router.add_text.call_args_list] == [("b", False), ("c", False), ("d", True)]
    router.fail.assert_not_called()


def test_an_interruption_reaches_an_utterance_whose_text_has_ended(old, new):
    handler = Mock()
    old.begin("s", handler, is_whole=True, now=0)
    old.tick(now=1)
    handler.interrupt.assert_not_called()
    new.interrupt("s")
    old.tick(now=2)
    handler.interrupt.assert_called_once()


def test_what_nobody_takes_is_bounded_and_does_not_reach_the_next_utterance(new, run, monkeypatch):
    monkeypatch.setattr(session_store, "MAX_FORWARDED", 3)
    for number in range(1, 9):
        new.add_segment("s", Segment(number, "a", last=False), now=0)
    new.interrupt("s")
    assert len(list(run.path.iterdir())) == 3
    new.begin("s", Mock(), is_whole=False, now=0)
    assert not list(run.path.iterdir())
