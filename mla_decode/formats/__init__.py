"""Cache formats. `plain`, `mxfp4` and `packed` define them, and `catalog` lists them."""
