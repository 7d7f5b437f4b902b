"""The Keras transmitter, receiver and critic for short blocks."""
