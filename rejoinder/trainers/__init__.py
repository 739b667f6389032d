"""Supervised and policy-gradient training on one shared loop."""
