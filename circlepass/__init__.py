"""A graph optimizer for .tflite and .circle files."""
