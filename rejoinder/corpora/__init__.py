"""Dialogues: reading, tokenising, splitting and batching."""
