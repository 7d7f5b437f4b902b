"""The generalised mutual information metric."""
