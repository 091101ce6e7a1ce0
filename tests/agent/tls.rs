//! `wss://`, through a proxy that ends TLS in front of real Letta.

use std::{env, sync::Arc};

use letta_agent::{
    ErrorKind, Server,
    testing::{TestRuntime, TestServer},
};
use tokio::{
    net::{TcpListener, TcpStream},
    process::Command,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

use crate::{bad_input::start_error, common::*};

/// Returns its port and its certificate, which is for `localhost`.
async fn proxy(server: &TestServer) -> (u16, String) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], made.signing_key.into());
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let upstream = reqwest::Url::parse(server.url()).unwrap().port().unwrap();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let handshake = acceptor.accept(client);
            tokio::spawn(async move {
                let mut letta = TcpStream::connect(("127.0.0.1", upstream)).await?;
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut letta).await
            });
        }
    });
    (port, made.cert.pem())
}

#[tokio::test]
async fn a_server_behind_tls_needs_a_certificate_for_its_name() {
    let server = TestServer::start().await.unwrap();
    let (port, certificate) = proxy(&server).await;
    let roots = server.dir().join("roots.pem");
    std::fs::write(&roots, certificate).unwrap();

    // The trusted roots come from the environment, which only a new process can have changed.
    let mut host = Command::new(env::current_exe().unwrap());
    host.args(["--ignored", "--exact", "tls::trusting_host"]).kill_on_drop(true);
    host.env("SSL_CERT_FILE", roots)
        .env("HOST_PORT", port.to_string())
        .env("HOST_TOKEN", server.token());
    let output = within(host.output()).await.unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed"), "{said}");
}

#[tokio::test]
#[ignore = "the host that another test starts"]
async fn trusting_host() {
    let (Ok(port), Ok(token)) = (env::var("HOST_PORT"), env::var("HOST_TOKEN")) else { return };
    let at = |host| Server::remote(format!("wss://{host}:{port}")).without_gateway().token(&token);
    assert_error(&start_error(at("127.0.0.1")).await, ErrorKind::Disconnected, "certificate");

    let model = model().await;
    let runtime = TestRuntime::start_with(&model, |builder| builder.server(at("localhost")));
    let runtime = runtime.await.unwrap();
    assert!(runtime.is_connected());
    assert_eq!(run(&chat(&runtime, define("desk")).await, "hello").await.text, "ok");
    runtime.shutdown().await.unwrap();
    assert!(!runtime.is_connected());
}
