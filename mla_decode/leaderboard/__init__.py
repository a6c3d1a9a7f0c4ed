"""GPU MODE's `amd-mixed-mla`. `task` is the whole way from its input to the dispatcher."""
