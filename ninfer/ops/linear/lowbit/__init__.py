"""Prefill matmuls with quantised activations (W8A8 and W4A4), through cuBLASLt."""
