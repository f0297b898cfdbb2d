"""/v1/realtime. The gateway holds the conversation, and each response sends all of it, to the prefix cache."""
