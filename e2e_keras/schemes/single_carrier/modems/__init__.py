"""The learned and classical frame modems, used from NumPy."""
