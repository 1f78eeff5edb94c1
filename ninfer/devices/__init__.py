"""The backends that hold memory and run kernels: a CUDA GPU, the CPU, NumPy, and a device for dry runs."""
