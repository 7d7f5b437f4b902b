"""The default trainer's schedule for short blocks. docs/training.md describes it."""
