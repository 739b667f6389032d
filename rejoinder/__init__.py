"""Train dialogue agents with reinforcement learning."""
