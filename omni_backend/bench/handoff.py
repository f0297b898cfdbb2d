"""Times the handoff of scattered pages in a real text-split server, against bare NIXL and the inline connector."""

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from omni_backend.bench.contest import OURS, Cost, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import Serving, read_counter, serving
from omni_backend.bench.work import prompts
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.engine.core import Entry
from omni_backend.kv.pool import PagePool
from omni_backend.metrics import TRANSFER_BYTES
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.scheduler import Scheduler
from omni_backend.transfer.nixl_build import load_nixl
from omni_client import Client

nixl = load_nixl()

PAGE_TOKENS = 16
PAGE_BYTES = 1 << 20  # with the model of `_save_model`
TIMEOUT_SECONDS = 60


class Scattering(Scheduler[Entry]):
    """Leaves only every other page free, so that no two of a request's pages can move as one."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        super().__init__(pool, limits)
        reservations = [pool.reserve([[]], [1]) for _ in range(pool.size)]
        every_other = reservations[::2]
        for reservation in random.Random(0).sample(every_other, len(every_other)):
            if reservation:
                pool.release(reservation)


def _save_model(folder: Path) -> None:
    """Saves a model that has much KV and hardly any arithmetic."""
    import torch
    from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8, "vocab_size": 49152}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "sliding_window": None}
    MistralForCausalLM(MistralConfig(**sizes, **heads, initializer_range=0.2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


def _agent(memory: Any) -> Any:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    config = nixl.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = 100_000
    agent = nixl.nixlAgent(f"bench-{os.getpid()}", config)
    agent.createBackend("UCX", {})
    agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(memory.ctypes.data, memory.nbytes, 0, "")]), [])
    return agent


def _offer_memory(size: int, pipe: Connection) -> None:
    """Runs in another process, and keeps a buffer registered for `_bare_nixl` to read."""
    memory = np.ones(size, np.uint8)
    agent = _agent(memory)
    pipe.send((agent.getLocalMD(), memory.ctypes.data))
    pipe.poll(3600)


@contextmanager
def _bare_nixl(max_size: int) -> Iterator[Callable[[int], Timed]]:
    """Yields a function that times one contiguous READ from another process, without the time to prepare it."""
    context = multiprocessing.get_context("spawn")
    our_end, their_end = context.Pipe()
    process = context.Process(target=_offer_memory, args=(max_size, their_end), daemon=True)
    process.start()
    try:
        if not our_end.poll(TIMEOUT_SECONDS):
            raise Disagreement("NIXL's other end did not start")
        metadata, remote_address = our_end.recv()
        memory = np.empty(max_size, np.uint8)
        agent = _agent(memory)
        remote_name = agent.loadRemoteMD(metadata)

        def read(size: int) -> Timed:
            memory[:size] = 0
            local = nixl.nixlXferDList(nixl.DRAM_SEG, [(memory.ctypes.data, size, 0)])
            remote = nixl.nixlXferDList(nixl.DRAM_SEG, [(remote_address, size, 0)])
            handle = agent.createXferReq(nixl.NIXL_READ, local, remote, remote_name, b"", [])
            started = time.perf_counter()
            status = agent.postXferReq(handle, b"")
            while status == nixl.NIXL_IN_PROG and time.perf_counter() < started + TIMEOUT_SECONDS:
                status = agent.getXferStatus(handle)
            seconds = time.perf_counter() - started
            agent.releaseXferReq(handle)
            if not memory[:size].all():
                raise Disagreement("NIXL's read is incomplete")
            return Timed(seconds)

        yield read
    finally:
        process.kill()
        process.join()


def _time_request(client: Client, pages: int, only_transfer: bool) -> Timed:
    """Times a request whose cost is mostly its handoff, since only the producer has the prompt cached."""
    prompt = prompts(1, [PAGE_TOKENS * pages])[0]
    started = time.perf_counter()
    result = client.text(prompt, max_tokens=1, temperature=0, logprobs=0)
    seconds = time.perf_counter() - started
    if only_transfer:
        assert result.stats is not None
        seconds = result.stats["stages"]["decode"]["transfer_ms"] / 1000
    return Timed(seconds, result.logprobs)


def _check_size(server: Serving, pages: int) -> None:
    """Raises if a request hands over fewer pages than the figure says."""
    before = read_counter(server, TRANSFER_BYTES.name)
    _time_request(server.client, pages, only_transfer=False)
    moved = read_counter(server, TRANSFER_BYTES.name) - before
    if moved < pages * PAGE_BYTES:
        raise Disagreement(f"a handoff of {pages} MiB moved only {moved:.0f} bytes")


def _median_round(pages: int, measure: Callable[[], Timed], number: int) -> Timed:
    if pages < 100:
        repeats = 9
    elif number == 0:
        repeats = 2  # the first request only fills the producer's cache
    else:
        repeats = 1
    results = [measure() for _ in range(repeats)]
    return Timed(statistics.median(each.seconds for each in results), results[-1].output)


def _compare(ours: list[Any], theirs: list[Any]) -> str:
    if theirs[-1] is None:  # a bare READ generates no token
        return ""
    if ours != theirs:
        raise Disagreement("the token after the handoff differs")
    return "the same token and logprob"


def _figure(pages: int, span: str, measures: dict[str, Callable[[], Timed]], options: Options) -> Figure:
    return contest(
        suite="handoff",
        work=f"{pages} MiB, {span}",
        unit="ms",
        amount=1,
        runners={name: partial(_median_round, pages, measure) for name, measure in measures.items()},
        compare=_compare,
        rounds=options.rounds,
        costs=dict.fromkeys(measures, Cost(bytes=2 * pages * PAGE_BYTES)),  # each byte is read and written
    )


def run(options: Options) -> Iterator[Figure]:
    page_counts = [int(part) for part in options.parts]
    most = max(page_counts)
    settings = [
        f"kv_cache_memory_bytes={(2 * most + 8) * PAGE_BYTES}",
        f"max_model_len={PAGE_TOKENS * most + 1}",
        f"scheduler_cls={__name__}.Scattering",
        "stages.decode.enable_prefix_caching=false",
    ]
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder))
        with (
            serving("text-split", folder, options, *settings) as ours,
            serving("text-split", folder, options, *settings, "kv_transfer_config.kv_connector=inline") as inline,
            _bare_nixl(most * PAGE_BYTES) as read,
        ):
            for pages in page_counts:
                _check_size(ours, pages)
                transfers: dict[str, Callable[[], Timed]] = {
                    OURS: partial(_time_request, ours.client, pages, only_transfer=True),
                    "one NIXL READ": partial(read, pages * PAGE_BYTES),
                }
                yield _figure(pages, "from ticket to ready", transfers, options)
                requests: dict[str, Callable[[], Timed]] = {
                    OURS: partial(_time_request, ours.client, pages, only_transfer=False),
                    "inline": partial(_time_request, inline.client, pages, only_transfer=False),
                }
                yield _figure(pages, "the whole request", requests, options)
