"""Has the Triton models. No other package imports triton_python_backend_utils."""
