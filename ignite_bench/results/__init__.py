"""What a run measured: its records, its statistics and its file. Nothing here imports torch."""
