"""MediaPipe's custom operators as builtins, for a target that lacks them."""
