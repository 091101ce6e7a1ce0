//! Hands a tenant's export to the browser, since a replica's own disk is out of an operator's reach.

use std::io::{self, Seek};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::{Error, ErrorKind, Result, Runtime};

/// The export lies in a temporary folder only until it is packed, into a file that has no name.
pub(super) async fn download(runtime: &Runtime, tenant: &str) -> Result<Response> {
    let dir = off_runtime(tempfile::tempdir).await?;
    let folder = dir.path().join("export");
    let exported = runtime.export(tenant, &folder).await;
    let packed = off_runtime(move || {
        let mut archive = tar::Builder::new(tempfile::tempfile()?);
        archive.append_dir_all("export", folder)?;
        dir.close()?;
        let mut file = archive.into_inner()?;
        file.rewind().map(|()| file)
    });
    let file = tokio::fs::File::from_std(exported.and(packed.await)?);
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(ReaderStream::new(file)))
        .into_response())
}

async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
        Error::new(
            ErrorKind::Store,
            format!("can't pack the export: {error}; check the temporary folder's disk"),
        )
    })
}
