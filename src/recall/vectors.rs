//! Embeddings as they are compared and stored.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    store::state::{LeaseGuard, State, keys::VECTORS, knowledge::VectorEntry},
    types::error::{ErrorKind, Result},
    util::threads::blocking,
};

/// A byte for each dimension is a quarter of the size, and ranks almost alike.
#[derive(Clone, Default)]
pub(crate) struct Vector {
    values: Box<[i8]>,
    length: f32,
}

/// One owner's, by the digests of their texts.
#[derive(Clone, Default)]
pub(crate) struct Vectors {
    by_digest: HashMap<u64, Vector>,
    pub(super) bytes: usize,
}

impl Vector {
    pub(super) fn new(values: &[f32]) -> Self {
        let largest = values.iter().fold(f32::MIN_POSITIVE, |largest, it| largest.max(it.abs()));
        Self::of_bytes(values.iter().map(|it| (it / largest * 127.0).round() as i8).collect())
    }

    fn of_bytes(values: Box<[i8]>) -> Self {
        Self { length: (dot(&values, &values) as f32).sqrt(), values }
    }

    /// The cosine, unless the two can't be compared.
    pub(super) fn likeness(&self, other: &Self) -> Option<f32> {
        let lengths = self.length * other.length;
        (lengths > 0.0 && self.values.len() == other.values.len())
            .then(|| dot(&self.values, &other.values) as f32 / lengths)
    }
}

/// It can't overflow for the dimensions that an embedder may give.
fn dot(one: &[i8], other: &[i8]) -> i32 {
    one.iter().zip(other).fold(0, |sum, (a, b)| sum.wrapping_add(i32::from(*a) * i32::from(*b)))
}

impl Vectors {
    pub(crate) fn get(&self, digest: u64) -> Option<&Vector> {
        self.by_digest.get(&digest)
    }

    fn insert(&mut self, digest: u64, vector: Vector) {
        self.bytes += vector.values.len() + 2 * size_of::<(u64, Vector)>();
        self.by_digest.insert(digest, vector);
    }

    /// Those of the owner at `path` that this model made. A record that is damaged counts as empty.
    pub(crate) async fn read(state: &State, path: &str, model: &str) -> Result<Self> {
        let (entries, model) = match state.entries(&VECTORS.at(path)).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => return Ok(Self::default()),
            entries => (entries?, model.to_owned()),
        };
        blocking(move || {
            let mut all = Self::default();
            for (digest, values) in
                entries.into_iter().filter(|it| it.model == model).flat_map(|it| it.vectors)
            {
                if let (Ok(digest), Ok(values)) =
                    (u64::from_str_radix(&digest, 16), BASE64_STANDARD.decode(values))
                {
                    all.insert(
                        digest,
                        Vector::of_bytes(values.into_iter().map(u8::cast_signed).collect()),
                    );
                }
            }
            Ok(all)
        })
        .await
    }

    /// Stores more of them, under [their lease](lease_vectors).
    pub(crate) async fn add(
        &mut self,
        lease: &LeaseGuard,
        path: &str,
        model: &str,
        new: Vec<(u64, Vector)>,
    ) -> Result<()> {
        let encode = |(digest, vector): &(u64, Vector)| {
            let bytes = Vec::from_iter(vector.values.iter().map(|it| it.cast_unsigned()));
            (format!("{digest:x}"), BASE64_STANDARD.encode(bytes))
        };
        let entry =
            VectorEntry { model: model.to_owned(), vectors: new.iter().map(encode).collect() };
        match self.by_digest.is_empty() {
            // This also drops another model's.
            true => lease.put(&VECTORS.at(path), &entry).await?,
            false => lease.append(&VECTORS.at(path), &entry).await?,
        }
        new.into_iter().for_each(|(digest, vector)| self.insert(digest, vector));
        Ok(())
    }
}

/// Whoever adds embeddings checks under this lease that their texts are still there.
pub(crate) async fn lease_vectors(state: &State, path: &str) -> Result<LeaseGuard> {
    state.lease(VECTORS.at(path).as_str(), "the embeddings").await
}

/// Deletes an owner's embeddings. None is added for as long as the lease is kept.
pub(crate) async fn remove_vectors(state: &State, path: &str) -> Result<LeaseGuard> {
    let lease = lease_vectors(state, path).await?;
    if state.has(&VECTORS.at(path)).await? {
        lease.delete(&VECTORS.at(path)).await?;
    }
    Ok(lease)
}
