"""Hopper's kernels, in Gluon with some PTX. The files beside their folders are shared."""
