"""Everything that touches the internals of transformers."""
