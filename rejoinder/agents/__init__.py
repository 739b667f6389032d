"""Neural networks: policies, classifiers and decoding."""
