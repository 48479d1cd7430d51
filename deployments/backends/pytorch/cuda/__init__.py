"""The path for CUDA, where the host takes longer to launch an operation than the GPU to run it."""
