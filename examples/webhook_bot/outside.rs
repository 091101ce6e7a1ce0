//! The services around the bot: where replies go, and a stand-in for a slow export.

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
    pub fn post(
        &self,
        reply: Value,
    ) -> impl Future<Output = Result<(), Box<dyn Error + Send + Sync>>> + use<> {
        let request = self.reply_url.clone().map(|url| self.client.post(url));
        async move {
            match request {
                Some(request) => {
                    let request = request.header(CONTENT_TYPE, "application/json");
                    request.body(reply.to_string()).send().await?.error_for_status()?;
                }
                None => println!("{reply}"),
            }
            Ok(())
        }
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
