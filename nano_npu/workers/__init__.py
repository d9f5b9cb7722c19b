"""The ranks of an engine: starting them, calling them, and detecting when one fails."""
