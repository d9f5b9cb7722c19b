"""Strings, templates and pixels on one side; token ids on the other. Nothing here imports torch."""
