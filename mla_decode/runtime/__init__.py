"""From a problem to the kernel and settings that run it."""
