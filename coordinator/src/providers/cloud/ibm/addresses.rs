//! Global IPs. One is ordered like any product, arrives later, and is then marked by a note on its subnet.

use std::time::{Duration, Instant};

use muster_shared::names::Name;
use serde_json::{Value, json};

use super::Ibm;
use super::api::{checked, items, text};
use crate::providers::cloud::http::lock;
use crate::providers::cloud::{Address, CloudError, FloatingIp, Result};

const RECORD: &str = "mask[id,ipAddress[ipAddress,subnetId,subnet[id,note]],destinationIpAddress[ipAddress],\
    billingItem[id,createDate,cancellationDate,orderItem[id,order[id]]]]";
/// How long an order whose reply was lost is given to show up.
const LATE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Ordered {
    As(i64),
    Perhaps(Instant),
}

fn note(record: &Value) -> Option<&str> {
    text(&record["ipAddress"]["subnet"]["note"]).map(str::trim)
}

/// It has no note and no route, and was ordered in the last day.
fn is_unclaimed(record: &Value) -> bool {
    note(record).is_none()
        && !record["destinationIpAddress"].is_object()
        // Either way, or a clock that is behind would take all of the account's addresses for new.
        && age(&record["billingItem"]["createDate"]).is_some_and(|age| age.abs() < 86_400.0)
}

fn is_within(period: Duration, date: &Value) -> bool {
    age(date).is_some_and(|age| age < period.as_secs_f64())
}

/// In seconds.
fn age(date: &Value) -> Option<f64> {
    Some(jiff::Timestamp::now().duration_since(text(date)?.parse().ok()?).as_secs_f64())
}

impl Ibm {
    fn note_prefix(&self) -> String {
        format!("muster:{}:", self.marker.fleet())
    }

    /// The global IPs that are not cancelled. One that an order of ours has brought gets its note.
    async fn records(&self) -> Result<Vec<Value>> {
        let mut records = self.list("globalIpRecords", RECORD).await?;
        records.retain(|record| text(&record["billingItem"]["cancellationDate"]).is_none());
        let orders = lock(&self.orders).clone();
        for record in &mut records {
            let order = record["billingItem"]["orderItem"]["order"]["id"].as_i64().map(Ordered::As);
            let Some((vip, _)) = orders.iter().find(|(_, ordered)| Some(**ordered) == order) else { continue };
            let Some(subnet) = record["ipAddress"]["subnetId"].as_i64() else { continue };
            let note = json!(format!("{}{vip}", self.note_prefix()));
            let call = format!("Network_Subnet/{subnet}/editNote");
            let reply = checked(self.call(&call, &[], std::slice::from_ref(&note)).await?)?;
            if reply.body != true {
                return Err(reply.doubt("the cloud declined"));
            }
            record["ipAddress"]["subnet"] = json!({ "note": note });
            lock(&self.orders).remove(vip);
        }
        Ok(records)
    }

    fn address(&self, record: &Value) -> Option<Address> {
        let ip = FloatingIp {
            id: record["ipAddress"]["subnetId"].as_i64()?.to_string(),
            address: text(&record["ipAddress"]["ipAddress"])?.parse().ok()?,
            name: note(record).map(str::to_owned),
            made_for: note(record).and_then(|note| note.strip_prefix(&self.note_prefix())?.parse().ok()),
            assigned: record["destinationIpAddress"].is_object(),
        };
        Some(Address { ip, billing_item: record["billingItem"]["id"].as_i64() })
    }

    pub async fn addresses(&self) -> Result<Vec<Address>> {
        Ok(self.records().await?.iter().filter_map(|record| self.address(record)).collect())
    }

    pub async fn create_address(&self, vip: &Name, _zone: &Name) -> Result<FloatingIp> {
        let earlier = lock(&self.orders).get(vip).copied();
        if !matches!(earlier, Some(Ordered::As(_))) {
            // A crash or a lost reply between the order and the note leaves an address that nothing proves to be ours.
            let records = self.records().await?;
            if let Some(record) = records.iter().find(|record| is_unclaimed(record)) {
                return Err(CloudError::passing(format!(
                    "the new global IP {} has no note, and may be from an order of Muster's that was cut short; \
                     if so, give its subnet the note {}{vip}, and if not, any other note",
                    text(&record["ipAddress"]["ipAddress"]).unwrap_or("that is on its way"),
                    self.note_prefix(),
                )));
            }
            if let Some(order) = self.undelivered_order(&records).await? {
                return Err(CloudError::passing(format!(
                    "order {order} is for a global IP that has not come yet, and may be Muster's"
                )));
            }
            if !matches!(earlier, Some(Ordered::Perhaps(at)) if at.elapsed() < LATE) {
                self.order_address(vip).await?;
            }
        }
        let made = self.addresses().await?.into_iter().find(|address| address.ip.made_for.as_ref() == Some(vip));
        Ok(made.ok_or_else(|| CloudError::passing("IBM Cloud has not delivered the global IP yet".to_owned()))?.ip)
    }

    /// A restart forgets Muster's orders, but the account does not.
    async fn undelivered_order(&self, records: &[Value]) -> Result<Option<i64>> {
        let newest_first = json!({ "operation": "orderBy", "options": [{ "name": "sort", "value": ["DESC"] }] });
        let filter = json!({ "orders": { "id": newest_first } }).to_string();
        let mask = "mask[id,status,createDate,items[id,categoryCode]]";
        let query = [("objectMask", mask), ("objectFilter", &filter), ("resultLimit", "0,100")];
        let reply = checked(self.call("Account/getOrders", &query, &[]).await?)?;
        let is_awaited = |order: &&Value| {
            let status = text(&order["status"]).unwrap_or_default().to_uppercase();
            // The order of an address that was released looks the same, so one that is approved counts only for a while.
            let is_open = status.starts_with("PENDING")
                || (!status.starts_with("CANCEL") && is_within(LATE, &order["createDate"]));
            is_open
                && items(&order["items"]).iter().any(|item| item["categoryCode"] == "global_ipv4")
                && !records.iter().any(|record| record["billingItem"]["orderItem"]["order"]["id"] == order["id"])
        };
        Ok(items(&reply.body).iter().find(is_awaited).and_then(|order| order["id"].as_i64()))
    }

    async fn order_address(&self, vip: &Name) -> Result<()> {
        let mask = [("objectMask", "mask[id,capacity,itemCategory[categoryCode],prices[id]]")];
        let products = checked(self.call("Product_Package/0/getItems", &mask, &[]).await?)?;
        let product = items(&products.body).iter().find(|item| item["itemCategory"]["categoryCode"] == "global_ipv4");
        let price = product.and_then(|product| items(&product["prices"]).first()?["id"].as_i64());
        let price =
            price.ok_or_else(|| CloudError::Permanent("IBM Cloud offers this account no global IP".to_owned()))?;
        let order = json!({
            "complexType": "SoftLayer_Container_Product_Order_Network_Subnet",
            "packageId": 0,
            "prices": [{ "id": price }],
            "quantity": 1,
        });
        let reply = self.call("Product_Order/placeOrder", &[], &[order]).await;
        let placed = reply.and_then(checked).and_then(|receipt| receipt.read("/orderId"));
        match placed {
            Ok(id) => lock(&self.orders).insert(vip.clone(), Ordered::As(id)),
            Err(CloudError::Unknown(_)) => lock(&self.orders).insert(vip.clone(), Ordered::Perhaps(Instant::now())),
            Err(_) => None,
        };
        placed.map(drop)
    }

    pub async fn release(&self, address: &Address) -> Result<()> {
        match address.billing_item {
            Some(item) => self.unless_gone(&format!("Billing_Item/{item}/cancelService"), &[]).await,
            // Cancelling takes the billing item away before the address.
            None => Ok(()),
        }
    }
}
