"""Logit processing, sampling and log-probabilities."""
