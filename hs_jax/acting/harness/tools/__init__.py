"""The five tool families, under their canonical names."""
