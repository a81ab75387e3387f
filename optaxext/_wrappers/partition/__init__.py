"""Named parameter groups."""
