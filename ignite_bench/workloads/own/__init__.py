"""A workload that the user brings."""
