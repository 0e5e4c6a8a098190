"""tflite-micro, with its reference kernels and with CMSIS-NN."""
