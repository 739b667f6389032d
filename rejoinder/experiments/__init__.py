"""The commands that span several models: a recipe's run, a sweep, and the report of either."""
