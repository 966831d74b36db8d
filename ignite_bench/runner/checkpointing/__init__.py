"""Saving a run after each epoch, and continuing it."""
