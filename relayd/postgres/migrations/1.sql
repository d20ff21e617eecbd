-- Every table has a primary key, because under someone's FOR ALL TABLES publication it could not be updated otherwise.

CREATE TABLE relayd.format (version integer PRIMARY KEY);

CREATE TABLE relayd.slots (
    slot text PRIMARY KEY,
    relay_id text NOT NULL,            -- random; names the Kafka transactional id and cursor
    generation text NOT NULL,          -- random; new whenever the slot is
    system_id text NOT NULL,
    ready boolean NOT NULL,            -- the slot has existed, so it is never made again unasked
    publication text NOT NULL,
    publication_oid oid NOT NULL,
    publication_xmin text NOT NULL,    -- changes with every ALTER PUBLICATION ... SET (...)
    publication_owner oid NOT NULL,
    made_publication boolean NOT NULL,
    delivery text NOT NULL DEFAULT 'at_least_once',  -- exactly_once only while Kafka has a current cursor
    epoch bigint NOT NULL DEFAULT 0,   -- rises at each takeover; shuts the last leader out
    gap text,                          -- a fault that could not be seen again after a restart
    halt jsonb,                        -- why the relay last halted, until one streams again
    mark jsonb,                        -- how far the stream had got at the last stop or new dead letter
    last_letter bigint NOT NULL DEFAULT 0,  -- later dead letters are provisional
    revision bigint NOT NULL DEFAULT 0,     -- rises with each write of dead letters
    delivered_xid bigint NOT NULL DEFAULT 0,  -- the slot was confirmed past every transaction before this
    routes text NOT NULL DEFAULT ''    -- fingerprint of the routes that the dead letters were filed under
);

CREATE TABLE relayd.outboxes (
    slot text REFERENCES relayd.slots ON DELETE CASCADE,
    name text,
    source text NOT NULL,              -- the table's name or the message prefix
    table_oid oid,
    membership oid,                    -- in pg_publication_rel; 0 in a publication for all tables; NULL after a lapse
    partitions oid[] NOT NULL DEFAULT '{}',  -- when it joined; an adopted slot's backlog may name them
    attachments jsonb NOT NULL DEFAULT '{}',  -- the partitions that hold no unrelayed rows: identity to name
    backfill boolean NOT NULL DEFAULT false,  -- its existing rows are still to be published
    start_lsn pg_lsn NOT NULL DEFAULT '0/0',  -- earlier commits were read from the table, not the stream
    joined_at timestamptz NOT NULL DEFAULT now(),
    skipped_by text[] NOT NULL DEFAULT '{}',  -- the columns that relayd.skipped digests, if it has any rows
    PRIMARY KEY (slot, name)
);

-- The rows that existing_rows left out.
CREATE TABLE relayd.skipped (
    slot text,
    outbox text,
    part bigint,
    digests bigint[] NOT NULL,
    PRIMARY KEY (slot, outbox, part),
    FOREIGN KEY (slot, outbox) REFERENCES relayd.outboxes ON DELETE CASCADE ON UPDATE CASCADE
);
ALTER TABLE relayd.skipped ALTER digests SET STORAGE EXTERNAL;

-- Each mapping that an outbox's events were sent under.
CREATE TABLE relayd.route_versions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot text NOT NULL,
    outbox text NOT NULL,
    mapping text NOT NULL,             -- JSON, as in the config
    until_xid bigint,                  -- no later transaction was sent under it; NULL for the current one
    FOREIGN KEY (slot, outbox) REFERENCES relayd.outboxes ON DELETE CASCADE ON UPDATE CASCADE
);

-- Operators insert; the leader sends the rows ahead of the stream and fills in the outcome.
CREATE TABLE relayd.resends (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot text NOT NULL REFERENCES relayd.slots ON DELETE CASCADE,
    kind text NOT NULL CHECK (kind IN ('replay', 'repair', 'recover')),
    records bigint NOT NULL,
    layouts jsonb NOT NULL,            -- by outbox: the columns of its rows
    mappings jsonb NOT NULL,           -- by outbox: the one that the plan was made with
    unread jsonb NOT NULL,             -- topic, partition and offset from which the plan knows nothing
    requested_by text NOT NULL DEFAULT session_user,
    requested_at timestamptz NOT NULL DEFAULT now(),
    done bigint NOT NULL DEFAULT 0,
    refusal text,                      -- why a topic would not take one of them, so that none was sent
    outcome text                       -- sent, refused, or abandoned
);
CREATE UNIQUE INDEX resends_open ON relayd.resends (slot) WHERE outcome IS NULL;

-- Copies, so that nothing is lost if the outbox's rows are deleted before they are sent. Removed once sent.
CREATE TABLE relayd.resend_rows (
    slot text NOT NULL,
    resend bigint,
    rank bigint,
    number bigint,
    outbox text NOT NULL,
    topic text NOT NULL,               -- empty if it could not be worked out
    key bytea,
    newest boolean NOT NULL,           -- newer than all that was relayed for its key, dead letters included
    fields bytea[] NOT NULL,
    PRIMARY KEY (resend, rank, number)
);

-- One row for each event and topic that waits. There is no foreign key, which would halve the rate of writing.
CREATE TABLE relayd.dead_letters (
    slot text,
    id bigint,                         -- rises in the order of the log
    topic text COLLATE "C",            -- empty if it could not be worked out
    key bytea,
    cause text NOT NULL,
    detail text NOT NULL,
    due_ms bigint,
    outbox text NOT NULL,
    event_id text,
    position text,
    in_order boolean NOT NULL,
    done text[] NOT NULL,              -- topics that have the event, or for which it was discarded
    attempts integer NOT NULL,
    committed_at timestamptz NOT NULL,
    size bigint NOT NULL,
    layout text NOT NULL,              -- JSON: the columns
    fields bytea[] NOT NULL,           -- their values, as text
    PRIMARY KEY (slot, id, topic)
);
CREATE INDEX dead_letters_by_key ON relayd.dead_letters (sha256(key), slot, topic, id);
CREATE INDEX dead_letters_heads ON relayd.dead_letters (sha256(key), slot, id) WHERE cause <> 'held';
CREATE INDEX dead_letters_due ON relayd.dead_letters (slot, due_ms) WHERE due_ms IS NOT NULL;

-- Operators insert; the leader acts and fills in the outcome. Kept as the record of who did what.
CREATE TABLE relayd.dead_letter_actions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot text NOT NULL,
    letter bigint NOT NULL,
    outbox text NOT NULL,
    topic text NOT NULL,
    event_id text,
    verb text NOT NULL CHECK (verb IN ('retry', 'discard')),
    changes jsonb NOT NULL DEFAULT '{}',
    requested_by text NOT NULL DEFAULT session_user,
    requested_from text,               -- the operating-system user and host, as the client gave them
    requested_at timestamptz NOT NULL DEFAULT now(),
    outcome text
);
CREATE INDEX dead_letter_actions_open ON relayd.dead_letter_actions (slot, letter) WHERE outcome IS NULL;
