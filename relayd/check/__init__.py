"""`relayd check`."""
