"""Fused loops: Numba on a CPU, and Triton on a GPU. Each does in one pass over memory what takes PyTorch
several, and is tested against the plain formula that serves every other device and type."""
