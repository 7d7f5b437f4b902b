"""The learned and classical short-block modems, used from NumPy."""
