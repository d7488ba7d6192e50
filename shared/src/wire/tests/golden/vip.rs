//! The status, and the resources of VIPs.

use super::*;

/// With every variant of every state.
pub fn status() -> (Status, Vec<u8>) {
    use {CheckState as C, ResourceState as R, VrrpState as V};
    let (message, diff) = (Some("m".to_owned()), Some("d".to_owned()));
    let resource =
        |state| ResourceStatus { key: "k".into(), state, message: message.clone(), diff: diff.clone(), repairs: 9 };
    let check = |state| CheckStatus { name: parsed("c"), state, message: message.clone() };
    let vrrp = |state| VrrpStatus {
        instance: "v".into(),
        router_id: Some(255),
        addresses: vec![parsed("10.0.0.9")],
        state,
        drainable: true,
        problem: message.clone(),
        repairs: 3,
    };
    let states = [R::Converged, R::Pending, R::Differs, R::Failed, R::Reverted, R::Held, R::Unsupported];
    let status = Status {
        about: Some(Received { generation: GENERATION, digest: Hash(B) }),
        busy: Some("busy".into()),
        failure: Some("full".into()),
        paused_until: Some(8),
        resources: states.map(resource).into(),
        checks: [C::Unknown, C::Passing, C::Failing].map(check).into(),
        vrrp: [V::Unknown, V::Master, V::Backup, V::Fault, V::Stopped].map(vrrp).into(),
        backends: vec![BackendStatus {
            vip: parsed("v"),
            service: parsed("s"),
            address: parsed("10.0.0.9:80"),
            up: true,
            message: message.clone(),
            connections: Some(2),
        }],
    };
    let each = |count: u8, before: &[u8], after: &[u8]| -> Vec<u8> {
        [count].into_iter().chain((0..count).flat_map(|state| bytes![before, [state], after])).collect()
    };
    let lists = bytes![
        each(7, b"\x01k", b"\x01\x01m\x01\x01d\x09"),
        each(3, b"\x01c", b"\x01\x01m"),
        each(5, b"\x01v\x01\xff\x01\0\x0a\0\0\x09", b"\x01\x01\x01m\x03"),
        b"\x01\x01v\x01s\0\x0a\0\0\x09\x50\x01\x01\x01m\x01\x02"
    ];
    (status, bytes![b"\x01", GENERATION_BYTES, B, b"\x01\x04busy\x01\x04full\x01\x08", lists])
}

pub fn resources() -> Vec<(Resource, ResourceFrame)> {
    let keepalived = KeepalivedSpec {
        content: Some(BLOB),
        generated: Some("g".into()),
        on_remove: OnRemove::Restore,
        sensitive: true,
    };
    let (floating, floating_bytes) = super::floating().remove(0);
    let vip = VipSpec {
        name: parsed("v"),
        addresses: vec![parsed("10.0.0.9")],
        interface: "e".into(),
        track: vec![parsed("c")],
        on_master: Some(Command { program: "m".into(), arguments: vec!["a".into()] }),
        on_backup: None,
        floating: Some(floating),
    };
    let vip_bytes = bytes![b"\x01v\x01\0\x0a\0\0\x09\x01e\x01\x01c\x01\x01m\x01\x01a\0\x01", floating_bytes];
    let balancer = BalancerSpec { config: "c".into(), draining: vec![parsed("10.0.0.9:80")] };
    vec![
        (Resource::Vip(vip), frame("vip:v", "vip", vip_bytes)),
        (Resource::Balancer(balancer), frame("balancer", "balancer", bytes![b"\x01c\x01\0\x0a\0\0\x09\x50"])),
        (
            Resource::Keepalived(keepalived),
            frame("keepalived", "keepalived", bytes![b"\x01", A, b"\xfc\x70\x11\x01\0\x01\x01g\0\x01"]),
        ),
        (Resource::Drain, frame("drain", "drain", Vec::new())),
    ]
}
