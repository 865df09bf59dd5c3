"""Tables, figures and pages from run and sweep folders. Nothing here imports torch."""
