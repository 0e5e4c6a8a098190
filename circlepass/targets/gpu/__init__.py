"""The GPU accelerator of LiteRT, and the older delegate in Android apps."""
