"""Implements `omni bench`, which compares the real server with baselines such as diffusers and llama.cpp.

A baseline is called a peer here. A suite is a module whose `run` yields a `Figure` for each measurement.
"""
