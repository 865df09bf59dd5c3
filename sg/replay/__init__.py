"""Recording the CPU kernels that some code runs, and running them again without Python or autograd."""
