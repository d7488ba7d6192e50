//! One line of the route table. A handler cannot be put in it without a role, nor with types that have no schema.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{self, MethodRouter};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::openapi::{Operation, Signature};
use crate::daemon::Daemon;
use crate::world::Role;

pub struct Route<S = Arc<Daemon>> {
    pub about: About,
    pub handler: MethodRouter<S>,
}

pub struct About {
    pub method: &'static str,
    pub path: &'static str,
    /// The least that a token must have. `None` only for what the front answers by itself.
    pub role: Option<Role>,
    pub id: &'static str,
    pub summary: &'static str,
    pub signature: fn(&mut Operation),
    /// Of an answer that is not one JSON value.
    pub media: Option<&'static str>,
    pub payload: Option<fn(&mut SchemaGenerator) -> Schema>,
}

macro_rules! methods {
    ($($method:ident),*) => {$(
        pub fn $method<H, T: 'static, A>(
            path: &'static str,
            role: impl Into<Option<Role>>,
            id: &'static str,
            summary: &'static str,
            handler: H,
        ) -> Self
        where
            H: Handler<T, S> + Signature<A>,
        {
            let (method, role, signature) = (stringify!($method), role.into(), <H as Signature<A>>::describe);
            let about = About { method, path, role, id, summary, signature, media: None, payload: None };
            Self { about, handler: routing::$method(handler) }
        }
    )*};
}

impl<S: Clone + Send + Sync + 'static> Route<S> {
    methods!(get, post, put, delete);

    /// For a handler that makes its own response.
    pub fn answers(mut self, media: &'static str) -> Self {
        self.about.media = Some(media);
        self
    }

    /// The same, where the response is a series of `T`.
    pub fn answers_with<T: JsonSchema>(mut self, media: &'static str) -> Self {
        self.about.payload = Some(SchemaGenerator::subschema_for::<T>);
        self.answers(media)
    }
}
