"""TF Serving's protocol and directory layout. Nothing here needs TensorFlow."""
