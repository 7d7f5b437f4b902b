"""A trained pair in forms that other programs use."""
