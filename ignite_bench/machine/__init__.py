"""Devices, cores, the heap, torch's global state, and what a GPU reports."""
