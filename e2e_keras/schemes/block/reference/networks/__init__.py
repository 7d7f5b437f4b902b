"""The networks of the two reference papers."""
