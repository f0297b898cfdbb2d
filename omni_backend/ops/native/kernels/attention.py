"""The kernel for attention. It splits the sequences into tasks, each of which keeps a running softmax over its keys."""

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
    """A task takes all KV heads, and so reads whole pages, if the step has enough decodes for all threads."""
    if seqs < MIN_TASKS_PER_THREAD * threads or args.heads > min(MAX_QUERIES, FEW_QUERIES * args.kv_heads):
        return 1
    for seq in range(seqs):
        if token_counts[seq] > 1:
            return 1
    return args.kv_heads


def attention(worker: Worker, args: Attention) -> None:
    """A task is one piece of one sequence's queries, in one KV head or in all."""
    keys = stack_floats(CHUNK_FLOATS)
    values = stack_floats(CHUNK_FLOATS)
    sharing = args.heads // args.kv_heads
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

    # A thread's tasks come in rising order, so it only ever moves on to later sequences.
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
