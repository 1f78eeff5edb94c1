"""The ops that models and drafters are written in.

Each op has a reference implementation in NumPy and CUDA kernels, and those that take most of the time have C kernels
for the CPU. In a large op's folder, op.py picks reference.py, cuda.py or cpu.py. A small op is one file.

A round (one decode-and-verify step) is batch-invariant: every op sums in an order that is fixed for each token,
whatever else the batch holds.
"""
