"""Keras functional transmitters, receivers and critics."""
