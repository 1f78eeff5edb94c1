"""Gated DeltaNet, the linear-attention layer of Qwen3.5 and later."""
