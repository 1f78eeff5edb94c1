"""`ninfer check`: compares a device's kernels with their reference implementations in NumPy."""
