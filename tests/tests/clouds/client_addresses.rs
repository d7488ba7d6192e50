//! Muster's clients, and floating IPs.

use std::time::Duration;

use muster::providers::cloud::{CloudError, FloatingIp};
use muster_tests::cloud::{Call, Cloud, Fault, Quirks};

use crate::account::{Account, FLEET, assert_passing, assert_permanent, assert_unknown};

in_every_cloud!(an_address_is_made_once_and_only_ours_is_released, a_lost_reply_makes_no_second_address);

fn create(account: &Account) -> Result<FloatingIp, CloudError> {
    account.run(account.client.create_floating_ip(&"Front_1".parse().unwrap(), &account.order(1).zone))
}

fn an_address_is_made_once_and_only_ours_is_released(cloud: Cloud) {
    let mut account = Account::open(cloud);
    account.cloud.set(Quirks::harden);
    let strangers = account.cloud.add_strangers(&["bystander"]);
    let ours = create(&account).unwrap();
    assert_eq!((ours.address, ours.assigned), (account.cloud.addresses()[0].ip, false));
    account.forget();
    assert_eq!(create(&account).unwrap(), ours);
    assert_eq!(account.run(account.client.floating_ips()).unwrap(), std::slice::from_ref(&ours));

    let find = |wanted: &str| account.run(account.client.find_floating_ip(wanted)).unwrap();
    let theirs = find("theirs").unwrap();
    assert_eq!((&theirs.made_for, theirs.assigned), (&None, true));
    assert_eq!((find(&theirs.address.to_string()), find("nonesuch")), (Some(theirs.clone()), None));
    let disguised = FloatingIp { made_for: ours.made_for.clone(), ..theirs };
    assert_permanent(account.run(account.client.release_floating_ip(&disguised)), "left alone");

    let server = account.cloud.state().servers[0].id;
    account.cloud.state().addresses[1].holder = Some(server);
    for _ in 0..2 {
        account.run(account.client.release_floating_ip(&ours)).unwrap();
    }
    assert!(account.cloud.addresses().is_empty());
    strangers.assert_untouched(&account.cloud);
}

fn a_lost_reply_makes_no_second_address(cloud: Cloud) {
    let mut account = Account::open(cloud);
    account.cloud.inject(Call::CreateAddress, Fault::LostReply, 1);
    assert_unknown(create(&account));
    account.forget();
    if cloud == Cloud::Ibm {
        // Nothing shows whose order it was, so the operator has to say.
        let note = format!("muster:{FLEET}:Front_1");
        assert!(create(&account).unwrap_err().to_string().contains(&note));
        account.cloud.state().addresses[0].name = note;
    }
    let found = create(&account).unwrap();
    assert_eq!(account.cloud.addresses().iter().map(|address| address.ip).collect::<Vec<_>>(), [found.address]);
}

#[test]
fn at_ibm_an_address_that_comes_late_is_known_by_its_order() {
    let account = Account::open(Cloud::Ibm);
    account.cloud.set(|quirks| quirks.list_delay = Duration::from_secs(3600));
    assert_passing(create(&account));
    assert_passing(create(&account));
    account.cloud.state().add_address("", None);
    account.cloud.set(|quirks| quirks.list_delay = Duration::ZERO);
    assert_eq!(create(&account).unwrap().address, account.cloud.addresses()[0].ip);
    assert_eq!((account.cloud.count(Call::CreateAddress), account.cloud.count(Call::Mark)), (1, 1));
}

#[test]
fn at_ibm_a_restart_before_the_address_has_come_orders_no_second() {
    let mut account = Account::open(Cloud::Ibm);
    account.cloud.set(|quirks| quirks.list_delay = Duration::from_secs(3600));
    assert_passing(create(&account));
    account.forget();
    assert!(create(&account).unwrap_err().to_string().contains("has not come yet"));
    account.cloud.set(|quirks| quirks.list_delay = Duration::ZERO);
    assert!(create(&account).unwrap_err().to_string().contains("give its subnet the note"));
    assert_eq!(account.cloud.count(Call::CreateAddress), 1);
}
