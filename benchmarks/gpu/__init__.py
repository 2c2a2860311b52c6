"""Proving and timing the CUDA path on a real GPU: `python -m benchmarks.gpu`."""
