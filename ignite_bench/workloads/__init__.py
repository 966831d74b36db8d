"""What is trained. The layers above know only the public Workload, which the recipes build like anyone else."""
