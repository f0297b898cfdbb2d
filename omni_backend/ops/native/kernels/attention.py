"""Splits a step's attention into tasks for the threads. Each task uses an online softmax, as FlashAttention does.

A query here is one query head of one token. A piece is up to PIECE_QUERIES queries of one sequence that share a KV
head. `few_queries.py` computes small pieces, as in decode, and `many_queries.py` computes large ones, as in prefill.
"""

from omni_backend.ops.native.arguments import THREADS, Attention, Ints
from omni_backend.ops.native.kernels.few_queries import FEW_QUERIES, MAX_QUERIES, attend_few
from omni_backend.ops.native.kernels.language import inline, offset, stack_floats
from omni_backend.ops.native.kernels.many_queries import PIECE_QUERIES, attend_many
from omni_backend.ops.native.kernels.pages import CHUNK_FLOATS, Piece
from omni_backend.ops.native.kernels.team import Worker, tasks
from omni_backend.ops.native.kernels.vectors import parts

MIN_TASKS_PER_THREAD = 4


@inline
def _heads_per_task(args: Attention, seqs: int, token_counts: Ints, threads: int) -> int:
    """Returns the number of KV heads that one task computes, which is either one or all of them.

    A task with all KV heads reads whole pages of the KV cache, but there are fewer such tasks. They are used only in a
    decode-only step that has enough sequences to keep every thread busy, and only if `attend_few` can hold all heads.
    """
    if seqs < MIN_TASKS_PER_THREAD * threads or args.heads > min(MAX_QUERIES, FEW_QUERIES * args.kv_heads):
        return 1
    for seq in range(seqs):
        if token_counts[seq] > 1:
            return 1
    return args.kv_heads


def attention(worker: Worker, args: Attention) -> None:
    """Computes attention for all sequences of a step. A task is one piece, or a decode token's pieces of all heads."""
    keys = stack_floats(CHUNK_FLOATS)
    values = stack_floats(CHUNK_FLOATS)
    sharing = args.heads // args.kv_heads  # the number of query heads that share one KV head
    # `attention_plan` in `ops.py` documents the arrays of the plan.
    seqs = args.plan[0]
    kv_lens = offset(args.plan, 1)
    token_counts = offset(kv_lens, args.tokens)
    contexts = offset(token_counts, seqs)
    page_counts = offset(contexts, seqs)
    pages = offset(page_counts, seqs)
    heads_per_task = _heads_per_task(args, seqs, token_counts, worker.program[THREADS])
    tasks_per_piece = args.kv_heads // heads_per_task
    all_tasks = 0
    for seq in range(seqs):
        all_tasks += tasks_per_piece * parts(token_counts[seq] * sharing, PIECE_QUERIES)

    # A thread gets its tasks in increasing order, so the search for a task's sequence continues from the previous one.
    seq = 0
    first_task = 0
    first_token = 0
    for task in tasks(worker, all_tasks):
        pieces = parts(token_counts[seq] * sharing, PIECE_QUERIES)
        while task >= first_task + tasks_per_piece * pieces:
            first_task += tasks_per_piece * pieces
            first_token += token_counts[seq]
            pages = offset(pages, page_counts[seq])
            seq += 1
            pieces = parts(token_counts[seq] * sharing, PIECE_QUERIES)
        kv_head, index = divmod(task - first_task, pieces)
        piece = Piece(
            args=args,
            kv_head=kv_head,
            first_query=index * PIECE_QUERIES,
            queries=min(PIECE_QUERIES, token_counts[seq] * sharing - index * PIECE_QUERIES),
            first_token=first_token,
            context=contexts[seq],
            paged=contexts[seq] + token_counts[seq] if args.is_stored else contexts[seq],
            pages=pages,
            kv_lens=offset(kv_lens, first_token),
        )
        if piece.queries <= FEW_QUERIES:
            attend_few(piece, heads_per_task, keys, values)
        else:
            attend_many(piece, keys, values)
