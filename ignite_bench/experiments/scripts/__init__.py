"""`watch`: one run of a command, and races of several."""
