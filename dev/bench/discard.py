"""The limit for one slot: a reader that counts inserts, throws them away, and prints how fast that went.

It pauses whenever the socket runs dry: a reader that wakes for every message slows the walsender down.
"""

import json
import select
import sys
import time

from psycopg import pq

from dev.bench.watching import UNTIMED_SHARE


def start_stream(dsn, slot, publication):
    conn = pq.PGconn.connect(dsn.encode())
    options = f"proto_version '1', publication_names '{publication}'"
    started = conn.exec_(f"START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})".encode())
    if started.status != pq.ExecStatus.COPY_BOTH:
        sys.exit(conn.get_error_message())
    return conn


def read(events, pause, **stream):
    conn = start_stream(**stream)
    get, inserts, first = conn.get_copy_data, 0, None
    while inserts < events:
        size, frame = get(1)
        if size > 25 and frame[25] == 73:  # an Insert, after the XLogData header
            inserts += 1
        elif size < 0:
            sys.exit(f"the stream ended after {inserts} of {events} inserts")
        elif size == 0 and select.select([conn.socket], [], [], 0)[0]:
            conn.consume_input()
        elif size == 0:
            now = time.perf_counter()
            if first is None and inserts >= events * UNTIMED_SHARE:
                first = (now, inserts, time.process_time())
            if first and inserts > first[1]:
                # Never sleep through the end of the backlog.
                time.sleep(min(pause, (events - inserts) * (now - first[0]) / (inserts - first[1])))
            else:
                time.sleep(pause if inserts else 0.001)
    if first is None:
        return None
    timed = events - first[1]
    return {
        "rate": timed / (time.perf_counter() - first[0]),
        "cpu": (time.process_time() - first[2]) / timed * 1e6,
    }


if __name__ == "__main__":
    print(json.dumps(read(**json.loads(sys.argv[1]))))
