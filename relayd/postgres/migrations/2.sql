ALTER TABLE relayd.slots
    ADD cursor_id text,                             -- replaces relay_id in Kafka's names, once recovered on another server
    ADD cursor_topic_id text,                       -- Kafka's id of the topic that has the checkpoints
    ADD cursor_epoch bigint NOT NULL DEFAULT 0,     -- the last epoch that has a checkpoint there; 0 if none has
    ADD created_lsn pg_lsn,                         -- where the slot was made, and stays until its first checkpoint
    ADD route_changes bigint NOT NULL DEFAULT 0,    -- added to the generation in relayd-position
    ADD repartition jsonb;                          -- the topic that `relayd repartition` has paused, and until when

-- The number of partitions that each topic's keys are hashed over. Added partitions do not change it.
CREATE TABLE relayd.topics (
    slot text REFERENCES relayd.slots ON DELETE CASCADE,
    topic text,
    topic_id text NOT NULL,
    partitions integer NOT NULL,
    PRIMARY KEY (slot, topic)
);

-- By OID, the partitions that have been checked for rows that did not pass through the WAL.
ALTER TABLE relayd.outboxes ADD leaves jsonb NOT NULL DEFAULT '{}';
WITH RECURSIVE trusted AS (
    SELECT slot, name, attachments, table_oid AS oid, '' AS attachment FROM relayd.outboxes
    UNION ALL SELECT slot, name, attachments, inhrelid, attachment || inhrelid || ':' || i.xmin || ' '
    FROM trusted JOIN pg_inherits i ON inhparent = trusted.oid AND attachments ? (inhrelid || ':' || i.xmin)
)
UPDATE relayd.outboxes o SET leaves = (
    SELECT coalesce(jsonb_object_agg(oid, jsonb_build_object(
        'name', format('%s.%I', relnamespace::regnamespace, relname), 'attachment', attachment,
        'filenode', relfilenode::bigint, 'toast', reltoastrelid::bigint)), '{}')
    FROM trusted t JOIN pg_class USING (oid) WHERE relkind = 'r' AND (t.slot, t.name) = (o.slot, o.name)
);
ALTER TABLE relayd.outboxes DROP attachments;
