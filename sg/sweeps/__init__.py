"""Many runs from one command: what to run, the checks before it, and the processes that run it."""
