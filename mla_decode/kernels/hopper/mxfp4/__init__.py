"""Hopper's kernel for up to 16 query rows of MXFP4, in Gluon with some PTX.

On long sequences it is about a tenth faster than cuda/memory_bound.cu, which takes every other call
of few rows. Nothing else uses this folder, so it can go once that kernel has caught up.
"""
