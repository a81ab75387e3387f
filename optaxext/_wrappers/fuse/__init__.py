"""Small leaves, stacked so that they step together."""
