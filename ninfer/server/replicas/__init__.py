"""Data parallelism: one engine for each GPU, behind one address, on Ray Serve."""
