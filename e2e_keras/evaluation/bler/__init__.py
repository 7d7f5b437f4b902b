"""The block error rate metric."""
