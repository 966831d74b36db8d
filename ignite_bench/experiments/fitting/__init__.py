"""`fit`: the memory that a run would need, from a step on fake tensors."""
