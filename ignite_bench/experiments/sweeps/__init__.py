"""Many runs, each in a fresh process."""
