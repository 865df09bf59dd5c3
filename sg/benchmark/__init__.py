"""Speed and memory beside the baselines. `python -m sg.bench` runs it."""
