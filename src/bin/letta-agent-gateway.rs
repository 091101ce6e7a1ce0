//! Runs the gateway by itself, beside a Letta server that hosts reach from elsewhere.

use std::{env, error::Error, net::SocketAddr, process::ExitCode};

use letta_agent::{Gateway, Provider};

const USAGE: &str = "\
Usage: letta-agent-gateway [--listen ADDRESS] PROVIDER[=URL]...

Relays Letta's requests to these providers, and to nothing else. It listens on
127.0.0.1:4600 unless told otherwise.

  LETTA_AGENT_GATEWAY_TOKEN   what hosts give to `Provider::through_gateway`:
                              16 or more random characters
  LETTA_AGENT_KEY_<PROVIDER>  a provider's key, if it is not in its usual
                              variable, such as ANTHROPIC_API_KEY

Example: letta-agent-gateway anthropic openai-compatible=http://127.0.0.1:8000/v1";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("letta-agent-gateway: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<(), Box<dyn Error>> {
    let (mut address, mut providers) = (SocketAddr::from(([127, 0, 0, 1], 4600)), Vec::new());
    let mut arguments = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "-h" | "--help" => {
                println!("{USAGE}");
                return Ok(());
            }
            "--listen" => {
                let given = arguments.next().and_then(|given| given.parse().ok());
                address = given.ok_or("--listen needs an address such as 127.0.0.1:4600")?;
            }
            flag if flag.starts_with('-') => {
                return Err(format!("unknown option {flag}\n\n{USAGE}").into());
            }
            named => providers.push(provider(named)),
        }
    }
    if providers.is_empty() {
        return Err(format!("name at least one provider\n\n{USAGE}").into());
    }
    let token =
        env::var("LETTA_AGENT_GATEWAY_TOKEN").map_err(|_| "set LETTA_AGENT_GATEWAY_TOKEN")?;
    let gateway = Gateway::start(address, &token, providers).await?;
    println!("Listening on {}", gateway.url());
    std::future::pending().await
}

fn provider(argument: &str) -> Provider {
    let (id, provider) = match argument.split_once('=') {
        Some((id, url)) => (id, Provider::new(id).base_url(url)),
        None => (argument, Provider::new(argument)),
    };
    match env::var(format!("LETTA_AGENT_KEY_{}", id.to_uppercase().replace('-', "_"))) {
        Ok(key) => provider.api_key(key),
        Err(_) => provider,
    }
}
