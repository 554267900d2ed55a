"""From a fault to running ranks. `recoveries` leads, and `planner` chooses the source."""
