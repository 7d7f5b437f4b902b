"""The default trainer's schedule for single-carrier frames. docs/frames.md describes it."""
