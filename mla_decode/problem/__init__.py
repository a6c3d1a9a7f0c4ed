"""A call, split into its tensors and a checked description that holds none of their data."""
