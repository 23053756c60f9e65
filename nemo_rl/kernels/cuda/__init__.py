"""Triton kernels. Import them only where they are used, since a machine with no GPU may have no Triton."""
