"""Measures of replies and dialogues. Nothing here trains a model."""
