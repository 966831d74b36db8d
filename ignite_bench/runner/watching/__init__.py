"""`watch` within a script's own processes, and the reading of what they report."""
