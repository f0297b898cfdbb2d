"""The worker process: it plans a stage's memory, loads its model, and runs its steps."""
