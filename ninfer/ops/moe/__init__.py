"""The experts of a mixture-of-experts (MoE) layer, as grouped matmuls."""
