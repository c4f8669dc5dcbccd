-- Schema version 2: the index of tasks and of work that holds. Applying it twice is harmless.

CREATE TABLE IF NOT EXISTS idempotent_index (
    name text COLLATE "C" PRIMARY KEY,
    list text COLLATE "C" NOT NULL,
    due  timestamptz      NOT NULL
);

CREATE INDEX IF NOT EXISTS idempotent_index_due ON idempotent_index (list, due);

INSERT INTO idempotent_schema (version) VALUES (2) ON CONFLICT DO NOTHING;
