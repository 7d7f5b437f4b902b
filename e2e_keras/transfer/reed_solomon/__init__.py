"""Burst formats 1 and 2: the Reed-Solomon outer code, for models of short blocks."""
