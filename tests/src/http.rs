//! Plain requests to a coordinator's `--http`.

use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::wait::PATIENCE;

#[derive(Clone)]
pub struct Http {
    url: String,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Http {
    pub fn new(url: &str, token: Option<&str>) -> Self {
        let headers = token.map(|token| ("authorization".to_owned(), format!("Bearer {token}")));
        Self { url: url.to_owned(), headers: headers.into_iter().collect() }
    }

    /// Adds a header to each request.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, json: &Value) -> Reply {
        self.clone().with("content-type", "application/json").send("POST", path, &json.to_string())
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &str) -> Reply {
        let _ = std::sync::Arc::unwrap_or_clone(muster_shared::transport::crypto()).install_default();
        let exchange = async {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE).build()?;
            let request = client.request(method.parse().unwrap(), format!("{}{path}", self.url));
            let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
            let response = request.body(body.to_owned()).send().await?;
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            reqwest::Result::Ok(Reply { status, headers, body: response.text().await? })
        };
        let reply = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(exchange);
        reply.unwrap_or_else(|error| panic!("{method} {path} failed: {error:?}"))
    }
}

impl Reply {
    /// Expects status 200, and parses the body.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("expected JSON in {self:?}"))
    }

    /// Expects this status, and the API's form of an error with this text in it.
    #[track_caller]
    pub fn fails(&self, status: u16, text: &str) {
        let json: Value = serde_json::from_str(&self.body).unwrap_or_default();
        let says_it = json["error"].as_str().is_some_and(|error| error.contains(text));
        assert!(self.status == status && says_it, "expected {status} and {text:?} in {self:?}");
    }
}
