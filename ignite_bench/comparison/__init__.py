"""Results side by side: which is faster, by how much, and whether that is fair to say. No torch."""
