"""Logits processors: the built-in ones, structured output, and the base class for a user's own."""
