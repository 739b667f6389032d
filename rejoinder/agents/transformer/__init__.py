"""A small word-level Transformer, trained from scratch."""
