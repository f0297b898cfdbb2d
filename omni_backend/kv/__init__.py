"""Pages, the prefix cache and reservations: numbers only, no tensors."""
