"""Matmuls of activations and quantised weights, SwiGLU, and the embedding lookup."""
