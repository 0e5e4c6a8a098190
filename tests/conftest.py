import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# TensorFlow turns these kernels on only for some processors. Only they dilate a depthwise filter.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
