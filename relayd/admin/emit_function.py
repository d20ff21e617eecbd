"""The SQL that gives applications in any language the checks and the lock of `relayd.outbox.emit`.

The functions run with their caller's rights and live outside the `relayd` schema, so they grant nothing.
"""

from collections.abc import Mapping

from psycopg import sql
from psycopg.postgres import types

from relayd._client import contract
from relayd.errors import ConfigError

_PAYLOAD_TYPES = {types[name].oid: name for name in ("jsonb", "json", "bytea", "text")}
_PAYLOAD_TYPES[types["varchar"].oid] = "text"
# The columns that matter here, of the table that set-up creates.
DEFAULT_COLUMNS = dict.fromkeys((*contract.COLUMNS, "headers"), 0) | {"payload": types["jsonb"].oid}
_LONGEST_NAME = 63

_BODY = """
#variable_conflict use_variable
DECLARE
    event_id uuid := gen_random_uuid();
    size bigint := coalesce(octet_length({payload_bytes}), 0) + coalesce(octet_length(headers::text), 0)
        + octet_length(aggregate_id) + octet_length(type);
BEGIN
    IF (aggregate_type <> '' AND aggregate_id <> '' AND type <> '') IS NOT TRUE THEN
        RAISE null_value_not_allowed
            USING MESSAGE = 'aggregate_type, aggregate_id and type must not be NULL or empty';
    ELSIF num_nulls(lock, tombstone, max_bytes) > 0 THEN
        RAISE null_value_not_allowed USING MESSAGE = 'lock, tombstone and max_bytes must not be NULL';
    ELSIF (payload IS NULL) <> tombstone THEN
        RAISE null_value_not_allowed
            USING MESSAGE = 'an event needs a payload, or else a NULL payload and tombstone => true';
    ELSIF jsonb_typeof(headers) <> 'object' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'headers must be a JSON object';
    ELSIF EXISTS (
        SELECT FROM jsonb_each(headers) h
        WHERE jsonb_typeof(h.value) <> 'string' OR h.key = '' OR starts_with(h.key, 'relayd-')
    ) THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'each header needs a string value, and a name that does not start with relayd-';
    ELSIF size > max_bytes THEN
        RAISE program_limit_exceeded USING
            MESSAGE = format('the event has %s bytes and the limit is %s', size, max_bytes),
            HINT = 'Send a reference to the data, or raise both Kafka''s limit and max_bytes.';
    END IF;
    IF lock THEN
        PERFORM {lock};
    END IF;
    {write}
    RETURN event_id;
END
"""

_NO_HEADERS = """IF headers <> '{}' THEN
        RAISE undefined_column USING MESSAGE = 'the outbox table has no headers column',
            HINT = 'Add "headers jsonb" to it, and run relayd setup --emit-function again.';
    END IF;
    """


def comment(slot: str) -> str:
    """The comment on each function, by which `relayd teardown` recognises it."""
    return f"Made by relayd for slot {slot}"


def for_table(slot: str, schema: str, table: str, columns: Mapping[str, int]) -> dict[str, str]:
    """The definition of SCHEMA.TABLE_emit, by name. Names are unquoted; `columns` gives each type's OID."""
    target = sql.Identifier(schema, table).as_string()
    if missing := [name for name in contract.COLUMNS if name not in columns]:
        needed = ", ".join(contract.COLUMNS)
        raise ConfigError(f"{target} has no column {', '.join(missing)}; the emit function needs {needed}.")
    if columns["payload"] not in _PAYLOAD_TYPES:
        raise ConfigError(f"The emit function needs {target}.payload to be jsonb, json, text or bytea.")
    names, values = list(contract.COLUMNS), ["event_id", "aggregate_type", "aggregate_id", "type", "payload"]
    if "headers" in columns:
        names.append("headers")
        values.append("coalesce(headers, '{}')")
    write = "" if "headers" in columns else _NO_HEADERS
    write += f"INSERT INTO {target} ({', '.join(names)})\n    VALUES ({', '.join(values)});"
    return _function(slot, schema, f"{table}_emit", _PAYLOAD_TYPES[columns["payload"]], write)


def for_messages(slot: str, prefix: str) -> dict[str, str]:
    """The definitions of public.PREFIX_emit_message, for JSON, and public.PREFIX_emit_bytes."""

    def write(payload_member: str) -> str:
        return f"""PERFORM pg_logical_emit_message(true, {sql.quote(prefix).strip()}, jsonb_build_object(
        'id', event_id, 'aggregatetype', aggregate_type, 'aggregateid', aggregate_id, 'type', type,
        'headers', headers, {payload_member})::text);"""

    as_base64 = (
        "CASE WHEN tombstone THEN 'payload' ELSE 'payload_base64' END,"
        " translate(encode(payload, 'base64'), chr(10), '')"
    )
    return {
        **_function(slot, "public", f"{prefix}_emit_message", "jsonb", write("'payload', payload::text")),
        **_function(slot, "public", f"{prefix}_emit_bytes", "bytea", write(as_base64)),
    }


def _function(slot: str, schema: str, name: str, payload_type: str, write: str) -> dict[str, str]:
    if len(name.encode()) > _LONGEST_NAME:
        raise ConfigError(
            f"Function name {name!r} is over {_LONGEST_NAME} bytes. Shorten the table or prefix."
        )
    body = _BODY.format(
        payload_bytes="payload" if payload_type == "bytea" else "payload::text",
        lock=contract.lock_aggregate(
            contract.gate_of("aggregate_type"), contract.key_of("aggregate_type", "aggregate_id")
        ),
        write=write,
    )
    quote = "$emit$"
    while quote in body:
        quote = quote[:-1] + "_$"
    function = sql.Identifier(schema, name).as_string()
    definition = (
        f"CREATE OR REPLACE FUNCTION {function}(\n"
        f"    aggregate_type text, aggregate_id text, type text, payload {payload_type},"
        " headers jsonb DEFAULT NULL,\n"
        "    lock boolean DEFAULT true, tombstone boolean DEFAULT false,"
        f" max_bytes integer DEFAULT {contract.MAX_BYTES}\n"
        f") RETURNS uuid LANGUAGE plpgsql AS {quote}{body}{quote};\n"
        f"COMMENT ON FUNCTION {function}(text, text, text, {payload_type}, jsonb, boolean, boolean, integer)"
        f" IS {sql.quote(comment(slot))}"
    )
    return {f"{schema}.{name}": definition}
