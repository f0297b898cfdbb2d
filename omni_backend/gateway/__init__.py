"""Serves OpenAI's routes and the playground. The gateway is a separate process, and an ordinary client of Triton."""
