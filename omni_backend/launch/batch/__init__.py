"""Implements `omni batch`, which runs a file of requests in OpenAI's batch format through the gateway."""
