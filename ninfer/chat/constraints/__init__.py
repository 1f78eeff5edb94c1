"""Constrained decoding (structured output): llguidance masks tokens to enforce a schema, grammar or tool choice."""
