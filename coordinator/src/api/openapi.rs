//! The OpenAPI document, made from the route table and the types of its handlers.

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::http::HeaderMap;
use axum::response::{NoContent, Response};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::route::About;
use super::views::ErrorView;
use super::{Answer, Caller, Failure, Role, Route, health, table};

const JSON: &str = "application/json";

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/openapi.json", Role::Read, "get_openapi", "Gives this document", serve)]
}

async fn serve() -> Answer<Value> {
    Ok(Json(document()))
}

pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|all| all.definitions_path = "/components/schemas".into());
    let mut operation = Operation {
        // A field that a request may leave out is in every answer, if only as null.
        requests: settings.clone().for_deserialize().into_generator(),
        answers: settings.for_serialize().into_generator(),
        path: "",
        json: Value::Null,
    };
    let open = health::routes().into_iter().map(|route| route.about);
    let mut paths = json!({});
    for about in open.chain(table().into_iter().map(|route| route.about)) {
        paths[about.path][about.method] = operation.describe(&about);
    }
    let health = &mut paths["/healthz"]["get"]["responses"];
    health["503"] = json!({ "description": "It cannot", "content": health["200"]["content"] });
    let failure = json!({
        "description": "The request was refused, or has failed",
        "content": { JSON: { "schema": operation.answers.subschema_for::<ErrorView>() } },
    });
    let mut schemas = operation.requests.take_definitions(true);
    schemas.extend(operation.answers.take_definitions(true));
    let token =
        "From `muster api-token create`. Each operation names the least role that it needs: read, plan or admin";
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Muster",
            "version": "1",
            "description": "The API of a Muster coordinator. Routes, fields and the values of enums are only ever added.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": { "Failure": failure },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer", "description": token } },
        },
    })
}

/// The one that is being described, and the schemas of all so far.
pub struct Operation {
    requests: SchemaGenerator,
    answers: SchemaGenerator,
    path: &'static str,
    json: Value,
}

impl Operation {
    fn describe(&mut self, about: &About) -> Value {
        self.path = about.path;
        self.json = json!({
            "operationId": about.id,
            "summary": about.summary,
            "security": Vec::from_iter(about.role.map(|role| json!({ "token": [role] }))),
            "responses": { "default": { "$ref": "#/components/responses/Failure" } },
        });
        (about.signature)(self);
        if let Some(media) = about.media {
            let payload = about.payload.map(|schema| json!({ "x-item-schema": schema(&mut self.answers) }));
            self.success(media, payload.unwrap_or_else(|| json!({})));
        }
        self.json.take()
    }

    fn parameter(&mut self, parameter: Value) {
        match &mut self.json["parameters"] {
            Value::Array(all) => all.push(parameter),
            none => *none = json!([parameter]),
        }
    }

    fn body(&mut self, media: &str, content: Value) {
        self.json["requestBody"] = json!({ "required": true, "content": { media: content } });
    }

    fn success(&mut self, media: &str, content: Value) {
        self.json["responses"]["200"] = json!({ "description": "Done", "content": { media: content } });
    }
}

/// What a handler may take.
pub trait Input {
    fn describe(_: &mut Operation) {}
}

impl<S> Input for State<S> {}
impl<T> Input for ConnectInfo<T> {}
impl Input for Caller {}
impl Input for HeaderMap {}

impl<T: JsonSchema> Input for Path<T> {
    fn describe(operation: &mut Operation) {
        let (name, schema) = (operation.path.split(['{', '}']).nth(1), operation.requests.subschema_for::<T>());
        operation.parameter(json!({ "name": name, "in": "path", "required": true, "schema": schema }));
    }
}

impl<T: JsonSchema> Input for Query<T> {
    fn describe(operation: &mut Operation) {
        let fields = T::json_schema(&mut operation.requests).to_value();
        for (name, schema) in fields["properties"].as_object().unwrap_or(&Map::new()) {
            let required = fields["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
            operation.parameter(json!({ "name": name, "in": "query", "required": required, "schema": schema }));
        }
    }
}

impl<T: JsonSchema> Input for Json<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.requests.subschema_for::<T>();
        operation.body(JSON, json!({ "schema": schema }));
    }
}

impl Input for Body {
    fn describe(operation: &mut Operation) {
        operation.body("application/octet-stream", json!({}));
    }
}

impl Input for Bytes {
    fn describe(operation: &mut Operation) {
        <Body as Input>::describe(operation);
    }
}

/// What a handler may give.
pub trait Output {
    fn describe(_: &mut Operation) {}
}

/// [`Route::answers`] says what it holds.
impl Output for Response {}

impl Output for NoContent {
    fn describe(operation: &mut Operation) {
        operation.json["responses"]["204"] = json!({ "description": "Done" });
    }
}

impl<T: JsonSchema> Output for Json<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.answers.subschema_for::<T>();
        operation.success(JSON, json!({ "schema": schema }));
    }
}

/// A function that takes the tuple `A` of [`Input`]s, and gives an [`Output`] or fails.
pub trait Signature<A> {
    fn describe(operation: &mut Operation);
}

macro_rules! signature {
    ($($input:ident),*) => {
        impl<F, Running, Given, $($input: Input),*> Signature<($($input,)*)> for F
        where
            F: FnOnce($($input),*) -> Running,
            Running: Future<Output = Result<Given, Failure>>,
            Given: Output,
        {
            fn describe(operation: &mut Operation) {
                $(<$input as Input>::describe(operation);)*
                <Given as Output>::describe(operation);
            }
        }
    };
}

signature!();
signature!(A);
signature!(A, B);
signature!(A, B, C);
signature!(A, B, C, D);
signature!(A, B, C, D, E);
