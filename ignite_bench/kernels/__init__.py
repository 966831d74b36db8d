"""Convolutions as matrix products. They know nothing of options or runs."""
