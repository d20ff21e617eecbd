"""The limit for latency: the least that can relay an event, on the same two libraries. It keeps no promise."""

import json
import select
import sys

from confluent_kafka import Producer

from dev.bench.discard import start_stream
from relayd.core.pgoutput import INSERT, KIND, parse_row


def relay(bootstrap_servers, topic, **stream):
    conn = start_stream(**stream)
    settings = {"enable.idempotence": True, "linger.ms": 0, "socket.nagle.disable": True}
    producer, decode = Producer({"bootstrap.servers": bootstrap_servers, **settings}), parse_row
    while (read := conn.get_copy_data(1))[0] >= 0:
        size, frame = read
        if size > KIND and frame[KIND] == INSERT:
            event_id, _, key, _, payload = decode(frame.tobytes())
            producer.produce(topic, payload, key, headers=[("id", event_id)])
        elif size == 0:
            select.select([conn.socket], [], [])
            conn.consume_input()
            producer.poll(0)


if __name__ == "__main__":
    relay(**json.loads(sys.argv[1]))
