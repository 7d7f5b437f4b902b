"""The experiments of Zhang and Van Huynh (arXiv 2305.07448): their figures and their claims."""
