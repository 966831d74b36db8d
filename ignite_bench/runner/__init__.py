"""One rank's run. Start reading at run.py."""
