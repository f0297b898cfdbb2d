"""The arguments of each kernel. The ops fill them in, and the kernels read the same classes.

Every field takes eight bytes, and a nested class takes those of its fields. A pointer is an address in Python, where 0
means that there is none, and can be indexed in a kernel.

A kernel's first argument is `tokens`, the number of rows that it works on. A graph replays the kernel with fewer tokens
than it was captured with, so no other argument may depend on that number.
"""

from typing import Annotated, Any, NamedTuple

Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int64"]
Words = Annotated[Any, "uint32"]

RUN_PROGRAM = "omni_run_program"  # the name of the machine code's entry point
MAX_HEAD_DIM = 256
NO_WINDOW = 1 << 40
ROUNDED_INPUTS = 32  # share a scale, if a product rounds its activations
DENSE_KEYS_MULTIPLE = 8  # dense attention pads its copies of the keys and values to a multiple of this

# These are the values of `Groups.codes`.
NO_CODES = 0
INT4_CODES = 1
INT8_CODES = 2
FP4_CODES = 3

# A program is a header and then its instructions, all in int64. These are indices into the header. The two counters
# that all threads update have a cache line each.
THREADS = 0
INSTRUCTIONS = 1
FAILED = 2  # a kernel sets it if a tensor holds an index that is out of range
STARTED = 3  # the threads that have joined
CLAIMED = 16
FINISHED = 32
HEADER_SIZE = 48

# These are indices into an instruction.
KERNEL_ADDRESS = 0
INSTRUCTION_SIZE = 1
ARGUMENTS = 2
TOKENS = ARGUMENTS


class Array(NamedTuple):
    """Points to rows of float32 or bfloat16 values. Each row is contiguous."""

    address: int
    stride: int  # the bytes from one row to the next
    itemsize: int


class Groups(NamedTuple):
    """Holds what the panels of a `GroupedMatrix` need besides their codes."""

    codes: int  # NO_CODES for any other matrix
    size: int  # the inputs in a group
    scales: Array  # a row for each group of each panel, with a value for each of the panel's outputs
    zeros: Array  # likewise, if the matrix has zero points
    rounds_inputs: int  # it may also be set for int8 weights without groups
    scratch: Floats  # a dequantized panel for each thread


class Panels(NamedTuple):
    """Points to a packed matrix, or to one for each expert."""

    values: Floats
    weights_per_lane: int  # 1 for float32, 2 for bfloat16, 4 for 8 bits and 8 for 4 bits
    inputs: int
    outputs: int
    scales: Floats  # one for each output
    bias: Array
    groups: Groups


class Activation(NamedTuple):
    kind: int
    alpha: float
    limit: float


class Add(NamedTuple):
    tokens: int
    out: Array
    first: Array
    second: Array
    width: int


class AddRmsNorm(NamedTuple):
    tokens: int
    total: Array  # it is written only if there is a delta
    normed: Array
    hidden: Array
    delta: Array
    weight: Array
    weight_rows: int
    row_of_token: Ints
    width: int
    eps: float


class AddModulate(NamedTuple):
    tokens: int
    total: Array  # it is written only if there is a delta
    normed: Array
    hidden: Array
    delta: Array
    gate: Array
    scale: Array
    shift: Array
    table_rows: int
    row_of_token: Ints
    width: int
    sandwich: int
    eps: float


class GatedActivation(NamedTuple):
    tokens: int
    out: Array
    gate_up: Array
    width: int  # of `out`
    activation: Activation


class Gelu(NamedTuple):
    tokens: int
    x: Array
    width: int
    exact: int


class RopeStore(NamedTuple):
    tokens: int
    qk: Array  # the result
    qkv: Array
    cos: Array
    sin: Array
    norm_weight: Array  # each row has the queries' weight and then the keys'
    norm_rows: int
    row_of_token: Ints
    norm_after_rope: int
    norm_groups: int
    eps: float
    keys: Array
    values: Array
    slot_of_token: Ints
    slots: int
    heads: int
    kv_heads: int
    head_dim: int
    pairs: int


class Linear(NamedTuple):
    tokens: int
    out: Array
    x: Array
    matrix: Panels
    adds: int  # the product is added to `out`
    tiles: Floats  # scratch for `x`, with its rows rounded up to whole tiles


class StreamingConv(NamedTuple):
    tokens: int  # the rows of all sequences
    out: Array
    x: Array
    past: Array  # a row for each sequence, with all its earlier rows
    residual: Array
    matrix: Panels
    snake: Floats
    rows: int  # of each sequence
    channels: int
    dilation: int
    in_pairs: int  # the scratch memory holds bfloat16, for the CPU's dot-product instruction
    block_sequences: int
    block_rows: int  # a whole number of tiles
    prefetch_bytes: int  # of the next panel, in each step of a tile
    scratch: Floats  # a block for each thread, with the rows before it


FOURIER_TAPS = 7
FOURIER_WINDOW = 16  # rows
FOURIER_OUTPUTS = FOURIER_WINDOW - FOURIER_TAPS + 1  # the rows that a window gives
FOURIER_CENTER = FOURIER_OUTPUTS // 2  # the row among those at which the inverse transform has the angle 0
FOURIER_FREQUENCIES = FOURIER_WINDOW // 2 + 1
FOURIER_PRODUCTS = 2 + 3 * (FOURIER_FREQUENCIES - 2)


class FourierConv(NamedTuple):
    tokens: int  # the windows of all sequences
    conv: StreamingConv  # its matrix is transformed, and its `block_rows` counts windows
    cos_sin: Floats  # [cosine or sine, frequencies, frequencies]


class AddLora(NamedTuple):
    tokens: int
    y: Array
    x: Array
    down: Array
    up: Array
    used_bounds: Ints
    slots: int
    slot_of_token: Ints
    scale_of_token: Floats
    inner: Floats  # scratch of [tokens, ranks]
    ranks: int
    inputs: int
    outputs: int


class Attention(NamedTuple):
    """Describes attention over packed sequences. Each has some keys in pages, and may have its own after those."""

    tokens: int
    out: Array
    q: Array
    k: Array  # given only if the step's keys are attended to and are not in the pages
    v: Array
    paged_keys: Array
    paged_values: Array
    plan: Ints  # as `attention_plan` lays it out
    is_stored: int  # the pages hold the step's keys too
    block_size: int
    page_stride: int  # in slots
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    scale: float
    soft_cap: float  # 0 for none
    sinks: Floats


class DenseAttention(NamedTuple):
    """Describes attention in bfloat16 within one sequence, without a mask or pages."""

    tokens: int
    out: Array
    q: Array
    k: Array
    v: Array
    keys: Floats  # scratch for a copy of `k`
    values: Floats  # scratch for a copy of `v`
    heads: int
    head_dim: int
    scale: float


class Experts(NamedTuple):
    """Describes a mixture of experts. An assignment is one of a token's `top_k` choices."""

    tokens: int
    out: Array
    x: Array
    router: Array
    router_bias: Floats
    gate_up: Panels
    down: Panels
    activation: Activation
    experts: int
    first_own: int
    own_experts: int
    top_k: int
    normalised: int
    is_routed: int  # the caller has filled `weights` and `chosen`
    # The rest is scratch. Each expert's assignments get consecutive rows, which start at a whole tile.
    scores: Floats  # [tokens, experts]
    weights: Floats  # for each assignment
    chosen: Ints  # each assignment's expert, counted from `first_own`
    row_of_assignment: Ints
    groups: Ints  # [own experts, 3]: an expert, its first row and its number of rows. Those without rows come last.
    tiles: Floats
    inner: Array  # [rows, 2 * inner size]
    results: Array  # [rows, hidden size]


class States(NamedTuple):
    """Points to one part of a recurrent layer's states. `StateStore` and `StatePlan` explain the fields."""

    pool: Floats
    page_size: int  # in values
    header: Ints
    row_of_token: Ints
    rows: Ints
    state_pages: int
    first_page: int
    first_head: int
    heads_per_page: int


class CausalConv(NamedTuple):
    tokens: int
    out: Array
    x: Array
    weight: Floats
    states: States
    heads: int
    width: int  # of one head
    taps: int


class GatedDeltaRule(NamedTuple):
    tokens: int
    out: Array
    qkv: Array
    b: Array
    a: Array
    decay_rates: Floats
    decay_bias: Floats
    states: States
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class GatedRmsNorm(NamedTuple):
    tokens: int
    out: Array
    x: Array
    gate: Array
    weight: Floats
    width: int  # of all heads
    head_dim: int
    eps: float


class SigmoidGate(NamedTuple):
    tokens: int
    out: Array
    x: Array
    gate: Array
    added: Array
    width: int
    gate_width: int  # `width`, or 1


class Sample(NamedTuple):
    tokens: int  # one for each request
    out: Ints
    logits: Array
    settings: Floats
    keys: Words
    floors: Floats
    weights: Floats  # scratch of [threads, padded_vocabulary]
    vocabulary: int
    padded_vocabulary: int


SAMPLE_BLOCK = 64  # tokens that the sampler looks at together, to which the vocabulary is padded

KERNEL_ARGUMENTS = (
    Add,
    AddRmsNorm,
    AddModulate,
    GatedActivation,
    Gelu,
    RopeStore,
    Linear,
    AddLora,
    Attention,
    DenseAttention,
    CausalConv,
    StreamingConv,
    FourierConv,
    GatedDeltaRule,
    GatedRmsNorm,
    SigmoidGate,
    Experts,
    Sample,
)


def symbol_of(arguments: type) -> str:
    """Returns the name in the machine code of the kernel that takes these arguments."""
    return f"omni_{arguments.__name__}"
