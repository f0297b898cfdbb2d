"""Shortens a stage's start, most of which the interpreter would spend on results that nobody reads.

The start still launches every kernel under all rules, so the record of compiled variants is complete. But the launches
of the kernels' check, the graphs' warm-up and the profile run compute nothing. The tests of the check itself run
without this.

A codec's convolutions have thousands of rows for each frame, which would take the interpreter minutes. So they run as
the plain op. The codec also gets graphs of only one batch size.
"""

from tests.simulated_cuda.kernels import computing_with

QUICK_START_VARIABLE = "SIMULATED_CUDA_QUICK_START"  # set for child processes


def compute_nothing(kernel, grid, arguments, options):
    if kernel.__name__ == "_sample":  # its tokens are used as indices, so they must be valid
        arguments["out"].zero_()


def launch_without_comparing(trial, fast, plain):
    for _ in fast():
        pass


def install(set_attribute=setattr):
    from omni_backend.layers import kernel_check
    from omni_backend.ops import streaming_conv
    from omni_backend.ops.graph import GraphPool
    from omni_backend.ops.kernels import streaming_conv as conv_kernels
    from omni_backend.runners.codec import graphs as codec_graphs
    from omni_backend.worker import sizing

    without_computing = computing_with(compute_nothing)
    set_attribute(kernel_check._Trial, "compare", without_computing(launch_without_comparing))
    set_attribute(GraphPool, "capture", without_computing(GraphPool.capture))
    set_attribute(conv_kernels, "streaming_conv", streaming_conv.streaming_conv)
    set_attribute(codec_graphs, "BATCH_SIZES", (2,))
    set_attribute(sizing, "profile_run", without_computing(sizing.profile_run))
