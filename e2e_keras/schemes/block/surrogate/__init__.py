"""Surrogates: differentiable models that are fitted to a link's input and output."""
