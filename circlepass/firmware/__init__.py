"""C++ sources that put a model into a firmware with tflite-micro."""
