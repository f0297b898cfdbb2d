"""Implements the Triton models. No other package imports triton_python_backend_utils.

A pipeline has a model for each replica of each stage, and two public models that clients call: NAME and NAME_stream.
Each public model is the other's sibling. A stub is the process in which Triton's Python backend runs a model.
"""
