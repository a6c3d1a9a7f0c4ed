"""The public calls. Under `torch.compile` each enters the graph as a `torch.library` op."""
