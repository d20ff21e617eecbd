"""`relayd import-debezium`."""
