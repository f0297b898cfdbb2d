"""Serves /v1/realtime.

The gateway holds the conversation, and sends all of it with each response. The prefix cache makes that cheap.
"""
