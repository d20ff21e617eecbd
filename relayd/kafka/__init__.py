"""Everything that talks to Kafka: producers, topic metadata, and reading topics back."""
