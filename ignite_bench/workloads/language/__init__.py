"""Causal language models: their shapes, their tokens and their recipe."""
