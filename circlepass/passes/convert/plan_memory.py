"""The name of the memory plan. The pipeline makes the plan itself, after the last rewrite."""

from circlepass.rewrite import Pass

PLAN_MEMORY = Pass(
    "plan_memory",
    "Lay out tflite-micro's arena ahead of time, with views and elementwise operators in place.",
)
PASSES = [PLAN_MEMORY]
