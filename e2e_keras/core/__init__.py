"""Conventions, statistics, files and the terminal. Nothing here needs TensorFlow."""
