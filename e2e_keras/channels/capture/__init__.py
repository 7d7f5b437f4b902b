"""A link fitted to recordings."""
