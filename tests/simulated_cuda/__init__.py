"""Simulated CUDA devices, on which the product's `cuda` path runs unchanged without a GPU.

Device tensors compute on the CPU, at once, and whatever breaks one of CUDA's rules raises an error. docs/testing.md
lists the rules, and what the simulation cannot show.

    state.py       the simulated hardware, and the record of faults, waits and launches
    streams.py     streams and events, and the detection of races between them
    memory.py      device allocations and pinned host memory
    driver.py      the driver's functions for memory that processes share
    tensor.py      the tensor class, and how an op runs on it
    op_rules.py    what CUDA refuses of an op's arguments, and which ops make the host wait
    graphs.py      capture and replay
    kernels.py     kernels in Triton's language, which run in its interpreter
    generators.py  random number generators that have a device
    nccl.py        NCCL's rules, over gloo
    install.py     puts all of this into torch
    quick_start.py lets a stage start without computing its kernels
    site/          installs the devices in child processes
"""
