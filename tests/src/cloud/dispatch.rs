//! What becomes of a request: it is logged, meets its fault if one is set, is authorised, and goes to its cloud's dialect.

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::faults::{Gate, Spring};
use super::http::{Request, Response};
use super::state::State;
use super::{Call, Cloud, Fault, Logged, Moment, Shared, cloudscale, hetzner, ibm, lock};

/// Or a refusal.
pub type Answer = Result<Response, Response>;

/// How one cloud speaks.
pub struct Dialect {
    pub classify: fn(&Request) -> Call,
    pub answer: fn(&mut State, &Request) -> Answer,
    /// Its usual error with a status.
    pub refuse: fn(u16) -> Response,
}

/// `None` hangs up.
pub fn respond(request: &Request, cloud: Cloud, shared: &Shared) -> Option<Response> {
    let dialect = [&hetzner::DIALECT, &cloudscale::DIALECT, &ibm::DIALECT][cloud as usize];
    let call = (dialect.classify)(request);
    let mut state = lock(&shared.state);
    let line = format!("{} {}", request.method, request.path);
    state.log.push(Logged { call, line, credentials: request.credentials.clone(), status: 0 });
    let entry = state.log.len() - 1;
    state.traps.retain(|trap| !matches!(&trap.spring, Spring::Hold(_, gate) if lock(gate).goes_on.is_some()));
    let trap = state.traps.iter_mut().find(|trap| trap.times > 0 && trap.call.covers(call));
    let spring = trap.map(|trap| {
        trap.times -= 1;
        trap.spring.clone()
    });
    drop(state);

    let carry_out = || carry_out(&mut lock(&shared.state), dialect, call, request);
    let response = match spring {
        None => carry_out(),
        Some(Spring::Fault(Fault::Refuse(status))) => (dialect.refuse)(status),
        Some(Spring::Fault(Fault::FailAfter(status))) => {
            carry_out();
            (dialect.refuse)(status)
        }
        Some(Spring::Fault(Fault::LostReply)) => {
            carry_out();
            return None;
        }
        Some(Spring::Fault(Fault::Page(status))) => Response::page(status),
        Some(Spring::Hold(Moment::BeforeEffect, gate)) => pass(&gate, shared).then(carry_out)?,
        Some(Spring::Hold(Moment::AfterEffect, gate)) => Some(carry_out()).filter(|_| pass(&gate, shared))?,
    };
    lock(&shared.state).log[entry].status = response.status;
    Some(response)
}

fn pass(gate: &Mutex<Gate>, shared: &Shared) -> bool {
    lock(gate).is_reached = true;
    while lock(gate).goes_on.is_none() && !shared.is_over.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(5));
    }
    lock(gate).goes_on == Some(true)
}

fn carry_out(state: &mut State, dialect: &Dialect, call: Call, request: &Request) -> Response {
    state.advance();
    let (cloud, credentials) = (state.cloud, &request.credentials);
    let reads = [Call::ListServers, Call::ReadServer, Call::ReadActions, Call::ReadAddresses, Call::Other];
    let writes = !reads.contains(&call) || (cloud != Cloud::Ibm && request.method != "GET");
    if state.quirks.elsewhere.contains(credentials) {
        return (dialect.answer)(&mut State::new(cloud), request).unwrap_or_else(|refusal| refusal);
    }
    if ![cloud.token(), cloud.vip_token()].contains(&credentials.as_str()) || state.quirks.revoked.contains(credentials)
    {
        return (dialect.refuse)(401);
    }
    let response = if state.requests_left < 1.0 {
        (dialect.refuse)(429)
    } else if state.quirks.read_only.contains(credentials) && writes {
        (dialect.refuse)(403)
    } else {
        state.requests_left -= 1.0;
        (dialect.answer)(state, request).unwrap_or_else(|refusal| refusal)
    };
    if cloud != Cloud::Hetzner {
        return response;
    }
    let left = state.requests_left as u64;
    let full_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600 - left;
    response.with("RateLimit-Limit", 3600).with("RateLimit-Remaining", left).with("RateLimit-Reset", full_at)
}
