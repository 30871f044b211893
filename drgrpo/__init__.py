"""Dr. GRPO for small language models, on fused decode kernels."""

__version__ = "0.1.0"
