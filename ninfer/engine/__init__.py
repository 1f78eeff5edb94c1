"""Serving: the Scheduler forms batches, the ModelRunner drives the device, and EngineCore joins them on one thread."""
