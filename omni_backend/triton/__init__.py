"""The Triton models. The only importer of triton_python_backend_utils."""
