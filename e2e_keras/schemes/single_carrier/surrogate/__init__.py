"""The surrogate of a link for single-carrier frames."""
