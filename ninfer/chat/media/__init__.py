"""Multimodal input: fetches and decodes a conversation's images and video, and expands their placeholder tokens."""
