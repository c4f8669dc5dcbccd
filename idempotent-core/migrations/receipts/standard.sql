CREATE TABLE IF NOT EXISTS idempotent_receipts (
    id         TEXT PRIMARY KEY,
    receipt    TEXT NOT NULL,
    ttl_ms     BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX IF NOT EXISTS idempotent_receipts_expiry ON idempotent_receipts (expires_at);
