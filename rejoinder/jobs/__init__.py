"""One module a command. A job resolves its settings, builds its parts, and hands each what it needs."""
