//! A server in front of the scripted model, for what no `Reply` can script.

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use letta_agent::testing::ScriptedModel;
use tokio::net::TcpListener;

/// Returns its origin. What `intercept` has no response for goes on to the model, at the same path.
pub async fn front(
    model: &ScriptedModel,
    intercept: impl Fn(&Request) -> Option<Response> + Clone + Send + Sync + 'static,
) -> String {
    let origin = origin_of(model);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let serve = move |request: Request| async move {
        if let Some(response) = intercept(&request) {
            return response;
        }
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let forward = client.request(head.method, format!("{origin}{}", head.uri.path()));
        let reply = forward.headers(head.headers).body(body).send().await.unwrap();
        (reply.status(), Body::from(reply.bytes().await.unwrap())).into_response()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
    url
}

pub fn origin_of(model: &ScriptedModel) -> String {
    model.base_url().trim_end_matches("/v1").to_owned()
}
