//! A connection of either kind that redis-rs has. A server's error is a value here, so that it
//! belongs to one command alone.

use deadpool_redis::redis::{Cmd, Pipeline, RedisResult, Value, aio::MultiplexedConnection};
#[cfg(feature = "cluster")]
use deadpool_redis::{
    cluster::ClusterConnection,
    redis::cluster_routing::{Route, SingleNodeRoutingInfo, SlotAddr},
};

#[derive(Clone)]
pub(super) enum Wire {
    Node(MultiplexedConnection),
    /// From the service's own pool, which keeps its nodes' settings to itself.
    #[cfg(feature = "cluster")]
    Cluster(ClusterConnection),
}

/// Which of a Cluster pool's nodes a pipeline goes to.
#[derive(Clone, Copy)]
pub(super) enum Toward<'a> {
    Any,
    Key(&'a [u8]),
    Slot(u16),
}

impl Wire {
    pub fn routes_by_itself(&self) -> bool {
        !matches!(self, Self::Node(_))
    }

    /// Sends the commands to one server, in order and on one connection.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub async fn send_all(
        &self,
        commands: Pipeline,
        toward: Toward<'_>,
    ) -> RedisResult<Vec<Value>> {
        let count = commands.len();
        match self.clone() {
            Self::Node(mut node) => node.send_packed_commands(&commands, 0, count).await,
            #[cfg(feature = "cluster")]
            Self::Cluster(mut cluster) => {
                if let (1, Toward::Key(_), Some(only)) = (count, toward, commands.cmd_iter().next())
                {
                    return Ok(vec![self.send(only).await?]);
                }
                let route = match toward {
                    Toward::Any => SingleNodeRoutingInfo::RandomPrimary,
                    Toward::Key(key) => {
                        SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master))
                    }
                    Toward::Slot(slot) => {
                        SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master))
                    }
                };
                Box::pin(cluster.route_pipeline(commands, 0, count, route)).await
            }
        }
    }

    pub async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        match self.clone() {
            Self::Node(mut node) => node.send_packed_command(command).await,
            #[cfg(feature = "cluster")]
            Self::Cluster(mut cluster) => match Box::pin(command.query_async(&mut cluster)).await {
                Err(error) if error.code().is_some() => error.try_into().map(Value::ServerError),
                reply => reply,
            },
        }
    }

    /// As [`send`](Self::send), with the server's error as an `Err`.
    pub async fn ask(&self, command: &Cmd) -> RedisResult<Value> {
        self.send(command).await?.extract_error()
    }

    /// Succeeds on any reply, and gives it. A Cluster needs only one node to answer.
    pub async fn ping(&self) -> RedisResult<Value> {
        let ping = || {
            let mut pipeline = Pipeline::new();
            pipeline.cmd("PING");
            Box::pin(self.send_all(pipeline, Toward::Any))
        };
        let tries = if self.routes_by_itself() { 12 } else { 1 };
        let (mut replies, _) = futures::future::select_ok((0..tries).map(|_| ping())).await?;
        Ok(replies.pop().unwrap_or_default())
    }
}
