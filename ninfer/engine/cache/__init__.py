"""Prefix caching (the "context cache" of the flags): keeps earlier requests' prefixes on the GPU, in RAM and on disk.

KV pages can be shared at any page boundary, but recurrent state cannot be rolled back. A request therefore resumes only
from a snapshot, which holds that state at one position. Flags, metrics and log messages call a snapshot a checkpoint.
"""
