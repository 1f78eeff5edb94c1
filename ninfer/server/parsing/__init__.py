"""What every API shares in reading a request: typed JSON fields, and the sampling and thinking settings."""
