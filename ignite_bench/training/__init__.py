"""The one train step, its warm-up, and evaluation, for any workload."""
