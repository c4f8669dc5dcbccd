-- Schema version 1 of PostgresStore. Applying it twice is harmless.

CREATE TABLE IF NOT EXISTS idempotent_records (
    name       text COLLATE "C" PRIMARY KEY,
    token      bigint      NOT NULL,
    sequence   bigint      NOT NULL,
    record     bytea       NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE INDEX IF NOT EXISTS idempotent_records_expires_at ON idempotent_records (expires_at);

CREATE TABLE IF NOT EXISTS idempotent_schema (
    version integer PRIMARY KEY
);

INSERT INTO idempotent_schema (version) VALUES (1) ON CONFLICT DO NOTHING;
