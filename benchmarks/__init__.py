"""Speed measurements: `python -m benchmarks` against peers, and `python -m benchmarks.wide` without."""
