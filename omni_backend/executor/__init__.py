"""What an engine and its worker say to each other. Nothing here imports torch."""
