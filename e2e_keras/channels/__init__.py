"""Links: whatever turns sent blocks into received ones."""
