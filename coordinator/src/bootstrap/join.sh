#!/bin/sh
# Joins this machine to its Muster fleet.
set -fu
addresses='@ADDRESSES@'
agents='@AGENTS@'

fail() {
  echo "muster: $1" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null 2>&1
}

# fetch HOST:PORT PATH, to standard output. The agent cannot use a proxy, so neither does this.
if has curl; then
  fetch() { curl -fsSg --noproxy '*' --connect-timeout 10 -m 600 "http://$1$2"; }
elif has wget; then
  fetch() { http_proxy='' timeout 600 wget -q -T 10 -t 1 -O - "http://$1$2"; }
elif has python3; then
  fetch() {
    timeout 600 python3 -c 'import http.client, sys
link = http.client.HTTPConnection(sys.argv[1], timeout=10)
link.request("GET", sys.argv[2])
sys.stdout.buffer.write(link.getresponse().read(1 << 28))' "$1" "$2"
  }
elif has bash; then
  fetch() {
    # shellcheck disable=SC2016
    timeout 300 bash -c 'host=${0%:*}; exec 3<>"/dev/tcp/${host//[][]}/${0##*:}" || exit
printf "GET %s HTTP/1.0\r\n\r\n" "$1" >&3
while read -r line && [ ${#line} -gt 1 ]; do :; done <&3
cat <&3' "$1" "$2"
  }
else
  fail "cannot fetch the agent: this machine has none of curl, wget, python3 and bash"
fi

arch=$(uname -m)
sum=
for agent in $agents; do
  [ "${agent%=*}" != "$arch" ] || sum=${agent#*=}
done
[ -n "$sum" ] || fail "the coordinator has no agent for $arch; 'muster release add' registers one"
has sha256sum || fail "cannot check the agent: this machine has no sha256sum"

# /tmp and /run may be mounted noexec.
work=$(mktemp -d /var/lib/muster-join.XXXXXX) || fail "cannot make a directory in /var/lib"
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

download() {
  for address in $addresses; do
    fetch "$address" "/agent/$sum" </dev/null | head -c 268435456 >"$work/muster-agent"
    [ "$(sha256sum <"$work/muster-agent")" != "$sum  -" ] || return 0
    echo "muster: no agent with the right hash came from $address" >&2
  done
  return 1
}

# For six hours or more.
round=0
until download; do
  round=$((round + 1))
  [ "$round" -le 750 ] || fail "giving up; is the coordinator's TCP port open to this machine?"
  sleep $((round < 30 ? round : 30))
done

chmod 700 "$work/muster-agent"
said=$("$work/muster-agent" --version 2>&1) ||
  fail "the agent cannot run here ($said); scripts/build-agent makes a static one for 'muster release add'"
"$work/muster-agent" install --join-file - <<'TOKEN'
@TOKEN@
TOKEN
