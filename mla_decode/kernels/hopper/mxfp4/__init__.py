"""Hopper's kernel for up to 16 query rows of MXFP4, in Gluon with some PTX.

It stays the default until cuda/mxfp4.cu is shown to be right and faster on a GPU. Nothing else uses
this folder, so it can then go.
"""
