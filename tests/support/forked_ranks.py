"""Starts rank workers by forking a process that has imported the libraries, which saves seconds for each rank.

The ranks run the product's own code. Only their start differs.
"""

import multiprocessing
from multiprocessing.connection import Connection

from omni_backend.distributed import rank_workers
from omni_backend.worker.rank_worker import RankWorker

CONTEXT = multiprocessing.get_context("forkserver")


class ForkedRank(CONTEXT.Process):
    def wait(self):
        self.join()


def serve(channel):
    RankWorker(Connection(channel.detach())).run()


def start_process(model, rank, channel, uses_nixl):
    process = ForkedRank(target=serve, args=(channel,), daemon=True)
    process.start()
    return process


def install(monkeypatch):
    CONTEXT.set_forkserver_preload(["tests.support.rank_imports"])
    monkeypatch.setattr(rank_workers, "start_process", start_process)
