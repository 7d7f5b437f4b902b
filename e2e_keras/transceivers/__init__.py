"""Learned, classical and served modems behind one encode/decode interface."""
