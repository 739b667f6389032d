"""Judges, the figures that compare models, and ratings by people."""
