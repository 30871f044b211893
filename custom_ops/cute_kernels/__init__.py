"""CuteDSL kernels. Only the ops import them, and only once CuteDSL is known to work."""
