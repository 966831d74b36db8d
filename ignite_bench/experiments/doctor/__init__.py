"""What this machine and a dataset can run, and what is wrong with them."""
