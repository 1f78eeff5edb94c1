"""The edge at which the flags of the C++ NInfer and its RTX 3090 fork become our options."""
