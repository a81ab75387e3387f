"""A whole step with fused attention, timed on a CPU beside its peers."""
