"""Measure a link's properties before training on it."""
