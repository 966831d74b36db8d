"""Steps that follow the run, outside the clock, to explain its speed."""
