"""A load generator that measures any OpenAI-compatible server from the outside."""
