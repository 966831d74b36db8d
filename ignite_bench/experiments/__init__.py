"""What takes many runs. They are started through trials.py."""
