"""Pulse shaping, bursts, and the synchroniser that recovers symbols from samples."""
