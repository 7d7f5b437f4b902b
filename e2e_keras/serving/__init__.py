"""An embedded server that speaks TF Serving's protocol."""
