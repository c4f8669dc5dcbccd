//! What a store holds, as the fixtures have it. Each time is in milliseconds from now, so a fixture
//! is as old when it is loaded as it was when it was made.

use std::{collections::BTreeMap, time::Duration};

use idempotent_tests::{postgres::Postgres, redis::Redis};
use serde_json::{Value, json};

use super::records::Place;

const INDEX: &str = "idem:index";

async fn now(redis: &Redis) -> i64 {
    let (seconds, micros): (i64, i64) = redis.query(&["TIME"]).await;
    seconds * 1000 + micros / 1000
}

/// The two members that an entry has on Redis.
fn members(entry: &Value, now: i64) -> [String; 2] {
    let (name, due) = (entry["name"].as_str().unwrap(), now + entry["due"].as_i64().unwrap());
    [format!("e{name}{due:014}"), format!("d{}{due:014}{}", &name[..16], &name[16..])]
}

async fn select(postgres: &Postgres, rows: &str) -> Value {
    let all = format!("SELECT coalesce(json_agg(it ORDER BY name), '[]')::text FROM ({rows}) it");
    let all = sqlx::query_scalar::<_, String>(sqlx::AssertSqlSafe(all));
    all.fetch_one(&postgres.pool(1).await).await.unwrap().parse().unwrap()
}

impl Place {
    /// Each record's name, its milliseconds left, and its content.
    pub async fn rows(&self) -> Value {
        let redis = match self {
            Self::Redis(redis) | Self::Encrypted(redis) | Self::AspNet(redis) => redis,
            Self::Postgres(postgres) => {
                let rows = "SELECT name, token, sequence, encode(record, 'hex') AS record,
                        (date_part('epoch', expires_at - now()) * 1000)::int8 AS left
                    FROM idempotent_records";
                return select(postgres, rows).await;
            }
        };
        let mut rows = Vec::new();
        for name in redis.keys().await {
            let left: i64 = redis.query(&["PTTL", &name]).await;
            rows.push(match redis.try_query::<Vec<u8>>(&["GET", &name]).await {
                Ok(record) => json!({ "name": name, "left": left, "record": hex::encode(record) }),
                Err(_) => {
                    let fields: BTreeMap<String, String> = redis.query(&["HGETALL", &name]).await;
                    json!({ "name": name, "left": left, "fields": fields })
                }
            });
        }
        rows.into()
    }

    /// Writes what [`rows`](Self::rows) gave, over any records of the same names.
    pub async fn load(&self, rows: &Value) {
        for row in rows.as_array().unwrap() {
            let (name, left) = (row["name"].as_str().unwrap(), row["left"].to_string());
            match self {
                Self::Redis(redis) | Self::Encrypted(redis) => {
                    redis.set(name, &hex::decode(row["record"].as_str().unwrap()).unwrap()).await;
                    redis.query::<()>(&["PEXPIRE", name, &left]).await;
                }
                Self::AspNet(redis) => {
                    for (field, value) in row["fields"].as_object().unwrap() {
                        redis.query::<()>(&["HSET", name, field, value.as_str().unwrap()]).await;
                    }
                    redis.query::<()>(&["PEXPIRE", name, &left]).await;
                }
                Self::Postgres(postgres) => {
                    let insert = r#"INSERT INTO idempotent_records
                        SELECT name, token, sequence, decode(record, 'hex'), now() + "left" * interval '1 ms'
                        FROM json_to_record($1::json)
                            AS it(name text, token int8, sequence int8, record text, "left" int8)
                        ON CONFLICT (name) DO UPDATE
                        SET record = excluded.record, expires_at = excluded.expires_at"#;
                    let pool = postgres.pool(1).await;
                    sqlx::query(insert).bind(row.to_string()).execute(&pool).await.unwrap();
                }
            }
        }
    }

    /// Each entry's name, which ends with its 64 hex digits, and the milliseconds until it is due.
    pub async fn index(&self) -> Value {
        let redis = match self {
            Self::Redis(redis) | Self::Encrypted(redis) | Self::AspNet(redis) => redis,
            Self::Postgres(postgres) => {
                let entries = "SELECT name, (date_part('epoch', due - now()) * 1000)::int8 AS due
                    FROM idempotent_index";
                return select(postgres, entries).await;
            }
        };
        let all: Vec<String> = redis.query(&["ZRANGE", INDEX, "0", "-1"]).await;
        let now = now(redis).await;
        let entry =
            |it: &str| json!({ "name": it[..64], "due": it[64..].parse::<i64>().unwrap() - now });
        let entries = Vec::from_iter(all.iter().filter_map(|it| it.strip_prefix('e')).map(entry));
        let mut again = Vec::from_iter(entries.iter().flat_map(|it| members(it, now)));
        again.sort();
        assert_eq!(again, all, "loading the entries would not give the same index");
        entries.into()
    }

    /// Adds what [`index`](Self::index) gave.
    pub async fn load_index(&self, entries: &Value) {
        match self {
            Self::Redis(redis) | Self::Encrypted(redis) | Self::AspNet(redis) => {
                let now = now(redis).await;
                for entry in entries.as_array().unwrap() {
                    let [by_name, by_time] = members(entry, now);
                    redis.query::<()>(&["ZADD", INDEX, "0", &by_name, "0", &by_time]).await;
                }
            }
            Self::Postgres(postgres) => {
                let insert = "INSERT INTO idempotent_index (name, list, due)
                    SELECT name, left(name, -48), now() + due * interval '1 ms'
                    FROM json_to_recordset($1::json) AS it(name text, due int8)";
                let pool = postgres.pool(1).await;
                sqlx::query(insert).bind(entries.to_string()).execute(&pool).await.unwrap();
            }
        }
    }

    /// Makes the store as it would be after `time` with no server.
    pub async fn pass(&self, time: Duration) {
        let time = time.as_millis() as i64;
        match self {
            Self::Redis(redis) | Self::Encrypted(redis) | Self::AspNet(redis) => {
                for name in redis.keys().await {
                    let left: i64 = redis.query(&["PTTL", &name]).await;
                    redis.query::<()>(&["PEXPIRE", &name, &(left - time).to_string()]).await;
                }
                let mut entries = self.index().await;
                for entry in entries.as_array_mut().unwrap() {
                    entry["due"] = json!(entry["due"].as_i64().unwrap() - time);
                }
                redis.query::<()>(&["DEL", INDEX]).await;
                self.load_index(&entries).await;
            }
            Self::Postgres(postgres) => {
                let pool = postgres.pool(1).await;
                for update in [
                    "UPDATE idempotent_records SET expires_at = expires_at - $1 * interval '1 ms'",
                    "UPDATE idempotent_index SET due = due - $1 * interval '1 ms'",
                ] {
                    sqlx::query(update).bind(time).execute(&pool).await.unwrap();
                }
            }
        }
    }
}
