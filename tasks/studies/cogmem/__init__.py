"""Whether a chat model can use what it was told earlier."""
