"""From a row to a Kafka record. No I/O."""
