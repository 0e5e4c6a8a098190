"""Makes a model fit into tflite-micro's arena: the memory plan, and the search for strips."""
