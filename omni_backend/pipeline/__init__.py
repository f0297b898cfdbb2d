"""A request's way through the stages: routing, retry and cancel."""
