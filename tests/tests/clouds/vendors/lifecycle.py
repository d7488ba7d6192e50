"""Takes servers, a group and a floating IP through their life with a vendor's own client.

usage: lifecycle.py hetzner|cloudscale|ibm ENDPOINT CREDENTIALS
"""

import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

E = TypeVar("E", bound=Exception)

NAMES = ["one", "two", "three", "four"]
LABELS = {"owner": "vendor"}
USER_DATA = "#!/bin/sh\necho Zürich\n"


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def refusal(kind: type[E], call: Callable[[], object]) -> E:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError("the call was not refused")


def hetzner(endpoint: str, token: str) -> None:
    from hcloud import APIException, Client
    from hcloud.images import Image

    def connect(token: str) -> Client:
        return Client(
            token, api_endpoint=endpoint, api_endpoint_hetzner=endpoint, poll_interval=0.1, poll_max_retries=1200
        )

    client = connect(token)
    assert refusal(APIException, connect("wrong").servers.get_all).code == "unauthorized"
    network = client.networks.get_by_name("backend")
    group = client.placement_groups.create("apart", "spread", LABELS).placement_group
    order = {
        "server_type": client.server_types.get_by_name("cx22"),
        "image": Image(name="debian-12"),
        "location": client.locations.get_by_name("nbg1"),
        "ssh_keys": [client.ssh_keys.get_by_name("ops")],
        "networks": [network],
        "placement_group": group,
        "labels": LABELS,
        "user_data": USER_DATA,
    }
    for created in [client.servers.create(name, **order) for name in NAMES]:
        for action in [created.action, *created.next_actions]:
            action.wait_until_finished()
    assert refusal(APIException, lambda: client.servers.create("one", **order)).code == "uniqueness_error"
    servers = client.servers.get_all(label_selector="owner=vendor")
    assert [(server.name, server.status) for server in servers] == [(name, "running") for name in NAMES]
    first, second = servers[:2]
    assert first.location.network_zone == "eu-central" and first.public_net.ipv4.ip and first.private_net[0].ip

    ip = client.floating_ips.create("ipv4", name="front", labels=LABELS, home_location=first.location).floating_ip
    for server in (first, second):
        ip.assign(server).wait_until_finished()
        assert client.floating_ips.get_by_id(ip.id).server.id == server.id
    ip.unassign().wait_until_finished()
    ip.delete()
    first.change_alias_ips(network, ["127.2.9.9"]).wait_until_finished()
    assert client.servers.get_by_id(first.id).private_net[0].alias_ips == ["127.2.9.9"]

    first.shutdown().wait_until_finished()
    second.power_off().wait_until_finished()
    wait_for("two to stop", lambda: all(client.servers.get_by_id(one.id).status == "off" for one in (first, second)))
    for server in servers:
        server.delete().wait_until_finished()
    wait_for("all to go", lambda: not client.servers.get_all(label_selector="owner=vendor"))
    assert refusal(APIException, lambda: client.servers.get_by_id(first.id)).code == "not_found"
    group.delete()


def cloudscale(endpoint: str, token: str) -> None:
    # The SDK reads this when it is imported.
    os.environ["CLOUDSCALE_API_URL"] = endpoint
    from cloudscale import Cloudscale, CloudscaleApiException

    client = Cloudscale(token)
    assert client.api_url == endpoint
    assert refusal(CloudscaleApiException, Cloudscale("wrong").server.get_all).status_code == 401
    zone = client.region.get_all()[0]["zones"][0]["slug"]
    network = next(one for one in client.network.get_all() if one["zone"]["slug"] == zone)
    group = client.server_group.create("apart", "anti-affinity", LABELS)
    for name in NAMES:
        client.server.create(
            name,
            client.flavor.get_all()[0]["slug"],
            client.image.get_all()[0]["slug"],
            zone,
            interfaces=[{"network": "public"}, {"network": network["uuid"]}],
            ssh_keys=["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 vendor"],
            server_groups=[group["uuid"]],
            user_data=USER_DATA,
            tags=LABELS,
        )

    def ours() -> list[dict]:
        return client.server.get_all(filter_tag="owner=vendor")

    wait_for("all to run", lambda: [(one["name"], one["status"]) for one in ours()] == [(n, "running") for n in NAMES])
    servers = ours()
    first, second = (server["uuid"] for server in servers[:2])
    assert [interface["type"] for interface in servers[0]["interfaces"]] == ["public", "private"]

    ip = client.floating_ip.create(4, scope="global", tags=LABELS)["network"].split("/")[0]
    for server in (first, second):
        client.floating_ip.update(ip, server_uuid=server)
        assert client.floating_ip.get_by_uuid(ip)["server"]["uuid"] == server
    client.floating_ip.delete(ip)

    client.server.stop(first)
    wait_for("one to stop", lambda: client.server.get_by_uuid(first)["status"] == "stopped")
    for server in servers:
        client.server.delete(server["uuid"])
    wait_for("all to go", lambda: not ours())
    assert refusal(CloudscaleApiException, lambda: client.server.get_by_uuid(first)).status_code == 404
    client.server_group.delete(group["uuid"])


def ibm(endpoint: str, credentials: str) -> None:
    import SoftLayer
    from SoftLayer.managers.vs_placement import PlacementManager

    def connect(user: str, key: str) -> SoftLayer.BaseClient:
        transport = SoftLayer.RestTransport(endpoint_url=endpoint)

        def paced(request: object) -> object:
            time.sleep(0.025)
            return transport(request)

        return SoftLayer.BaseClient(auth=SoftLayer.BasicHTTPAuthentication(user, key), transport=paced)

    client = connect(*credentials.split(":"))
    guests, network, groups = SoftLayer.VSManager(client), SoftLayer.NetworkManager(client), PlacementManager(client)
    assert refusal(SoftLayer.SoftLayerAPIError, connect("no", "body")["Account"].getSshKeys).faultCode == 401
    router, rule = groups.get_routers()[0], groups.get_rule_id_from_name("SPREAD")[0]
    group = groups.create({"name": "apart", "backendRouterId": router["id"], "ruleId": rule})
    order = {
        "domain": "fleet.test",
        "cpus": 2,
        "memory": 2048,
        "datacenter": "fra02",
        "os_code": "DEBIAN_12_64",
        "ssh_keys": [SoftLayer.SshKeyManager(client).list_keys(label="ops")[0]["id"]],
        "userdata": USER_DATA,
    }
    ids = [guests.create_instance(hostname=name, tags="owner:vendor", **order)["id"] for name in NAMES[:-1]]
    receipt = guests.order_guest({"hostname": NAMES[-1], "tags": "owner:vendor", "placement_id": group["id"], **order})
    ids.append(receipt["orderDetails"]["virtualGuests"][0]["id"])
    assert [one["guestCount"] for one in groups.list() if one["id"] == group["id"]] == [1]
    assert all(guests.wait_for_ready(guest, limit=120, delay=0.1, pending=True) for guest in ids)

    def ours() -> list[dict]:
        return list(guests.list_instances(tags=["owner:vendor"], limit=3))

    servers = ours()
    assert [server["hostname"] for server in servers] == NAMES

    placed = network.add_global_ip()["orderId"]
    records = network.list_global_ips(mask="mask[id,ipAddress,billingItem.orderItem.order]")
    record = next(one for one in records if one["billingItem"]["orderItem"]["order"]["id"] == placed)
    subnet = record["ipAddress"]["subnetId"]
    assert network.edit_note_subnet(subnet, "front")
    for server in servers[:2]:
        route = (subnet, "SoftLayer_Network_Subnet_IpAddress", server["primaryIpAddress"])
        assert [network.route(*route), network.route(*route)] == [True, False]
    assert network.cancel_global_ip(record["id"])

    client["Virtual_Guest"].powerOffSoft(id=ids[0])
    client["Virtual_Guest"].powerOff(id=ids[1])
    wait_for(
        "two to stop", lambda: all(guests.get_instance(one)["powerState"]["keyName"] == "HALTED" for one in ids[:2])
    )
    assert all(guests.cancel_instance(guest) for guest in ids)
    wait_for("all to go", lambda: not ours())
    assert refusal(SoftLayer.SoftLayerAPIError, lambda: guests.get_instance(ids[0])).faultCode == 404
    assert groups.delete(group["id"])


def main(cloud: str, endpoint: str, credentials: str) -> None:
    assert urlsplit(endpoint).hostname == "127.0.0.1", "only a simulator on loopback may be called"

    def only_loopback(event: str, arguments: tuple) -> None:
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise RuntimeError(f"the client was about to call {arguments[0]}")

    sys.addaudithook(only_loopback)
    {"hetzner": hetzner, "cloudscale": cloudscale, "ibm": ibm}[cloud](endpoint, credentials)


if __name__ == "__main__":
    main(*sys.argv[1:])
