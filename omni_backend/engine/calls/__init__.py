"""Is the engine of a stage that calls a function or a Triton model."""
