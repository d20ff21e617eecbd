"""The private parts of `relayd.outbox` and `relayd.inbox`, which run inside users' applications."""
