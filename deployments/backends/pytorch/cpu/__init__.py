"""Our own kernels for x86-64 CPUs, where torch's many small operations take half of a step."""
