CREATE TABLE IF NOT EXISTS idempotent_receipts (
    id         VARCHAR(80) PRIMARY KEY,
    receipt    MEDIUMTEXT NOT NULL,
    ttl_ms     BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    INDEX idempotent_receipts_expiry (expires_at)
) ENGINE = InnoDB;
