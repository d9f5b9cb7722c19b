"""The ranks of an engine: starting them, calling them, and noticing when one fails."""
