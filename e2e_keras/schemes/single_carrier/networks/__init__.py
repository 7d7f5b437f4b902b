"""Keras models for frames. Their networks slide along the frame, one step for each message."""
