"""Takes each request through the stages: routing, retries and cancellation."""
