"""Input and output processing: turns conversations into a job's tokens, and output tokens into typed events."""
