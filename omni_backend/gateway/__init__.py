"""OpenAI's routes and the playground, as a client of Triton."""
