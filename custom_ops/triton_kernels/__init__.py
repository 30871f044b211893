"""Triton kernels. Only the ops import them, and only once Triton is known to work."""
