"""A stage: joins scheduler, worker and connector."""
