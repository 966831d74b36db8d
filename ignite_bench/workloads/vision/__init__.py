"""Image classification: the workload behind the built-in recipes."""
