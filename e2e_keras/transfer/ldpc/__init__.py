"""Burst format 3: the LDPC outer code, for models of frames."""
