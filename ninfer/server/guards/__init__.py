"""What protects the server before a body is parsed: access control, and bounds on the memory of a large request."""
