"""What is trained. The layers above know a workload only through the protocols in workload.py."""
