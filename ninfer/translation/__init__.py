"""Translates the flags and config keys of the C++ NInfer ("upstream") and its RTX 3090 fork into our options."""
