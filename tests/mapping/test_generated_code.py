"""The Python that a mapping is compiled to."""

import gc
import inspect
import linecache
import textwrap
import traceback

from relayd.core import pgoutput
from tests.core.frames import insert
from tests.mapping.routed import router, table, verdict

ROUTE = """\
def route(row, position_headers):
    col_id = row[0]
    col_aggregatetype = row[1]
    col_aggregateid = row[2]
    col_payload = row[3]
    col_type = row[4]
    col_headers = row[5]
    try:
        topics = cached_topics(col_aggregatetype)
        if not topics:
            topic = (TEMPLATE % ((fail(MISSING_FIELD, AGGREGATETYPE_IS_NULL) if col_aggregatetype is None else col_aggregatetype), ))
            topics = legal_topics(TOPIC_SETTING, RESERVED_TOPICS, topic, quote=True)
            remember(TOPIC_CACHE, col_aggregatetype, topics)
        key = col_aggregateid
        if key is None:
            fail(NULL_KEY, AGGREGATEID_IS_NULL)
        value = col_payload
        event_id = col_id
        if event_id is None:
            fail(MISSING_FIELD, ID_IS_NULL)
        headers = [(ID_HEADER, event_id)]
        size = len(key) + (len(value) if value else 0) + len(event_id) + 22
        header = col_type
        if header is not None:
            headers.append((TYPE_HEADER, header))
            size += len(header) + 12
        extra = col_headers
        if extra and extra != b'{}':
            size += add_headers(headers, extra)
        if position_headers is not None:
            headers += position_headers
            size += 124
        return new_tuple(Record, (topics, key, value, headers, -1, 0, size))
    except Unroutable as error:
        locate(row, error)
        raise
"""  # noqa: E501

# `route_frame` has this once for each column, and then the statements of `route`.
DECODE_COLUMN = """\
    if frame[cell_end] == 116:  # text
        cell = cell_end + 5
        cell_end = cell + cell_length(frame, cell_end)[0]
        col_{0} = frame[cell:cell_end]
    elif frame[cell_end] == 110:  # NULL
        cell_end += 1
        col_{0} = None
    else:
        raise ValueError
"""
ROUTE_FRAME = """\
def route_frame(frame, position_headers):
    cell_end = 33
{columns}\
    if cell_end > len(frame):
        raise ValueError
{statements}\
    return (topics, key, value, headers, -1, 0, size)
"""


def test_the_default_mappings_source():
    columns, _ = table(type="Placed", headers="{}")
    plan = router("").plan(columns)
    assert plan.source == ROUTE
    statements = ROUTE[ROUTE.index("        topics =") : ROUTE.index("        return")]
    assert inspect.getsource(plan.frame_router(pgoutput.decoding)) == ROUTE_FRAME.format(
        columns="".join(DECODE_COLUMN.format(column.name) for column in columns),
        statements=textwrap.indent(textwrap.dedent(statements), "    "),
    )


def test_a_traceback_shows_the_generated_line():
    assert "fail(NULL_KEY, AGGREGATEID_IS_NULL)" in "".join(
        traceback.format_exception(verdict(aggregateid=None))
    )


def test_the_source_is_freed_with_its_plan():
    plan = router("").plan(table()[0])
    file = plan.route.__code__.co_filename
    assert file in linecache.cache
    del plan
    gc.collect()
    assert file not in linecache.cache


def test_no_column_name_becomes_code_or_shadows_another():
    names = [
        *("x = 1\nraise SystemExit #", "'); raise SystemExit('", '"""', "\\", "{0}%s", "__import__('os')"),
        *(
            "a b",
            "a-b",
            "a_b",
            "a_b_2",
            "A_B",
            "1st",
            "é",
            "名前",
            "\ufb01",
            "fi",
            "x" * 62 + "1",
            "x" * 62 + "2",
        ),
        *("None", "class", "row", "frame", "key", "len", "fail", "cell_end", "col_id", "TEMPLATE"),
    ]
    columns, row = table(**{name: f'{{"m": {n}}}' for n, name in enumerate(names)})
    quoted = ['"' + name.replace('"', '""') + '"' for name in names]
    headers = {name: {"field": f"{field}.m"} for name, field in zip(names, quoted, strict=True)}
    plan = router({"headers": headers, "key": "".join(f"{{{field}}}" for field in quoted)}).plan(columns)
    record = plan.route(row, None)
    assert record.key == b"".join(row[4:])
    assert record.headers[1:] == [(name, b"%d" % n) for n, name in enumerate(names)]
    assert plan.frame_router(pgoutput.decoding)(insert(*row), None) == record
    assert not {"SystemExit", "__import__"} & set(plan.route.__code__.co_names)
