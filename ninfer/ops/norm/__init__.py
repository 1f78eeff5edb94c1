"""The residual stream, fused with the RMSNorm that reads it."""
