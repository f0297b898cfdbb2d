"""Defines each op in plain torch. Faster implementations are in `kernels` for GPUs, and in `native` for CPUs."""
