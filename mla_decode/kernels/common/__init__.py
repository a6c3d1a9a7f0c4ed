"""What the Triton and Gluon kernels share: arguments, scheduler, softmax, partials, launch."""
