"""What a training run will take, before it is launched."""

from greentrain.planning.planner import plan
from greentrain.planning.result import Plan, RunEstimate

__all__ = ["Plan", "RunEstimate", "plan"]
