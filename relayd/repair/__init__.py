"""`relayd verify`, `replay` and `recover`, and the job that sends what they ask for."""
