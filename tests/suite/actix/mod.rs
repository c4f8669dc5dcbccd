//! Requests and responses, through the attribute, the filter and the dashboard.

mod bodies;
mod calling;
mod clients_leaving;
mod composing;
mod credentials;
pub(crate) mod dashboard;
mod declared_credentials;
mod deploys;
mod filter;
mod forms;
mod jobs;
mod logs_metrics_and_openapi;
mod path_parameters;
mod replays;
mod requests;
mod service_settings;
mod uploads;
