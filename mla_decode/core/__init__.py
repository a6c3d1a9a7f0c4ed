"""Facts about tensors and devices. Nothing here knows about attention."""
