//! The services around the bot: where replies go, and stand-ins for the accounts and a slow export.

use std::{error::Error, time::Duration};

use reqwest::{Client, Url, header::CONTENT_TYPE};
use serde_json::Value;

#[derive(Clone)]
pub struct Outside {
    pub client: Client,
    /// Without one, replies are printed.
    pub reply_url: Option<Url>,
    /// The bot's own address, to which the export reports.
    pub own_url: String,
}

impl Outside {
    pub async fn post(&self, reply: Value) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Some(url) = self.reply_url.clone() else {
            println!("{reply}");
            return Ok(());
        };
        let request = self.client.post(url).header(CONTENT_TYPE, "application/json");
        request.body(reply.to_string()).send().await?.error_for_status()?;
        Ok(())
    }

    /// A real bot would ask the shop's database.
    pub async fn account_of(&self, customer: &str) -> std::io::Result<String> {
        Ok(format!("The customer is {customer:?}. They have 2 orders, and no open ticket."))
    }

    /// A real service would outlive the bot. If this one dies with it, the call's deadline ends it.
    pub fn start_export(&self, id: String) {
        let report = self.client.post(format!("{}/exports/{id}", self.own_url));
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(2)).await;
            if let Err(error) = report.body("The export is at /files/orders.csv").send().await {
                eprintln!("The export can't report back: {error}");
            }
        });
    }
}
