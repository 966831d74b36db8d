"""Errors, files, units and signals, for every layer. Nothing here imports torch."""
