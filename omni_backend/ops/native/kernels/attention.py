"""Splits a step's attention into tasks for the threads. Each task uses an online softmax, as FlashAttention does.

A query here is one query head of one token. A piece is up to PIECE_QUERIES queries of one sequence that share a KV
head. `few_queries.py` computes small pieces, as in decode, and `many_queries.py` computes large ones, as in prefill.
`single_query.py` computes the pieces of one query, which occur only if the heads share no KV heads.
"""

from omni_backend.ops.native.arguments import THREADS, Attention, Ints
from omni_backend.ops.native.kernels.few_queries import FEW_QUERIES, MAX_QUERIES, attend_few
from omni_backend.ops.native.kernels.language import inline, offset, stack_floats
from omni_backend.ops.native.kernels.many_queries import PIECE_QUERIES, attend_many
from omni_backend.ops.native.kernels.pages import CHUNK_FLOATS, Piece
from omni_backend.ops.native.kernels.single_query import attend_single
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


@inline
def _heads_per_single_query_task(args: Attention, seqs: int, threads: int) -> int:
    """Returns the most heads with which the threads get equally much work. More heads read longer runs of memory."""
    for heads in range(min(args.kv_heads, MAX_QUERIES), 1, -1):
        num_tasks = seqs * args.kv_heads // heads
        if args.kv_heads % heads == 0 and (num_tasks % threads == 0 or num_tasks >= 2 * MIN_TASKS_PER_THREAD * threads):
            return heads
    return 1


@inline
def _is_single_query(args: Attention, tokens: int) -> bool:
    return tokens == 1 and args.heads == args.kv_heads


@inline
def _count_tasks(args: Attention, tokens: int, usual_heads: int, single_query_heads: int) -> int:
    """Returns the number of tasks for a sequence with so many tokens."""
    heads = single_query_heads if _is_single_query(args, tokens) else usual_heads
    return args.kv_heads // heads * parts(tokens * args.heads // args.kv_heads, PIECE_QUERIES)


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
    single_query_heads = _heads_per_single_query_task(args, seqs, worker.program[THREADS])
    all_tasks = 0
    for seq in range(seqs):
        all_tasks += _count_tasks(args, token_counts[seq], heads_per_task, single_query_heads)

    # A thread gets its tasks in increasing order, so the search for a task's sequence continues from the previous one.
    seq = 0
    first_task = 0
    first_token = 0
    for task in tasks(worker, all_tasks):
        seq_tasks = _count_tasks(args, token_counts[seq], heads_per_task, single_query_heads)
        while task >= first_task + seq_tasks:
            first_task += seq_tasks
            first_token += token_counts[seq]
            pages = offset(pages, page_counts[seq])
            seq += 1
            seq_tasks = _count_tasks(args, token_counts[seq], heads_per_task, single_query_heads)
        is_single_query = _is_single_query(args, token_counts[seq])
        heads = single_query_heads if is_single_query else heads_per_task
        head_group, index = divmod(task - first_task, parts(token_counts[seq] * sharing, PIECE_QUERIES))
        piece = Piece(
            args=args,
            kv_head=head_group * heads,
            first_query=index * PIECE_QUERIES,
            queries=min(PIECE_QUERIES, token_counts[seq] * sharing - index * PIECE_QUERIES),
            first_token=first_token,
            context=contexts[seq],
            paged=contexts[seq] + token_counts[seq] if args.is_stored else contexts[seq],
            pages=pages,
            kv_lens=offset(kv_lens, first_token),
        )
        if is_single_query:
            attend_single(piece, heads)
        elif piece.queries <= FEW_QUERIES:
            attend_few(piece, heads, keys, values)
        else:
            attend_many(piece, keys, values)
