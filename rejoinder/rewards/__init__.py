"""Rewards and their mixture."""
