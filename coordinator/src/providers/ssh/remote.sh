#!/bin/sh
# Runs as root on a machine of a static pool. The rest of the input is the agent's binary, if one is sent.
# shellcheck disable=SC2154 # remote.rs sets the errand's variables above this text.
# shellcheck disable=SC2317 # Functions are also called through must and trap.
set -u
umask 022
export LC_ALL=C PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH"
cd / || exit

marker=/etc/muster/claim.json
bin=/usr/local/bin
installed=$bin/muster-agent
[ -s "$installed" ] || installed=/usr/bin/muster-agent # The package's.
state=/var/lib/muster-agent
unit=muster-agent.service
lock=/run/muster-claim.lock
staging=
locked=

say() {
  printf '\n@muster %s=%s\n' "$1" "$(printf %s "$2" | base64 | tr -d '\n')"
}

finish() {
  say cause "${2:-}"
  say outcome "$1"
  exit 0
}

# must ACTION COMMAND...
must() {
  action=$1
  shift
  said=$("$@" 2>&1 9>&-) || finish failed "cannot $action: $(printf %s "$said" | tail -n 8)"
}

clean_up() {
  [ -z "$staging" ] || rm -rf "$staging"
  [ -z "$locked" ] || rm -f "$lock"
}

# A coordinator that was killed leaves its errand running here, and then sends the next.
take_lock() {
  until [ -n "$locked" ]; do
    umask 077
    exec 9>>"$lock"
    umask 022
    flock -w 300 9 || finish failed "another claim or release has been running there for 5 minutes"
    # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
    if [ "$(stat -c %i "$lock" 2>/dev/null)" = "$(stat -L -c %i /proc/self/fd/9)" ]; then locked=yes; fi
  done
}

# Sets $found to the marker in Base64. Fails only if there is certainly none.
read_marker() {
  if ! said=$(stat "$marker" 2>&1); then
    case $said in *"No such file"*) ;; *) finish marker-unreadable "$said" ;; esac
    [ ! -L /etc/muster ] || [ -d /etc/muster ] || finish marker-unreadable "/etc/muster is a link to nowhere"
    return 1
  fi
  [ -f "$marker" ] || finish marker-unreadable "it is not a regular file"
  [ "$(stat -L -c %s "$marker")" -le 4096 ] || finish marker-unreadable "it is too large to be a marker"
  found=$(base64 "$marker" 2>&1) || finish marker-unreadable "$found"
  found=$(printf %s "$found" | tr -d '\n')
}

say_marker() {
  printf '\n@muster marker=%s\n' "$found"
}

# Fails if there is no marker, and ends the errand if there is another than ours.
is_claimed() {
  read_marker || return 1
  [ "$found" != "$our_marker" ] || return 0
  say_marker
  finish failed "its marker changed while it was being read"
}

write_marker() {
  mkdir -p /etc/muster &&
    printf %s "$our_marker" | base64 -d >"$marker.new" &&
    sync "$marker.new" &&
    # Unlike a rename, a link fails if the name is taken. Power fails here: no marker, or a whole one.
    ln -T "$marker.new" "$marker" &&
    rm "$marker.new" &&
    sync /etc/muster /etc
}

remove_marker() {
  rm -f "$marker.new" "$marker" && sync /etc/muster && { rmdir /etc/muster 2>/dev/null || true; }
}

# A shell refuses a binary that the kernel will not load, where timeout alone would run it as a script.
try_agent() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  timeout 60 sh -c '"$0" --version' "$agent" 2>&1
}

# Staged where the agent will live, because /tmp may not allow programs to run.
receive_agent() {
  must "create $bin" mkdir -p "$bin"
  # Only a power failure leaves one of these behind.
  find "$bin" -maxdepth 1 -name '.muster-upload.*' -mmin +60 -exec rm -rf {} +
  said=$(mktemp -d "$bin/.muster-upload.XXXXXX" 2>&1) || finish cannot-run "$bin cannot be written: $said"
  staging=$said
  agent=$staging/muster-agent
  must "store the agent in $bin" dd of="$agent" bs=65536 status=none
  [ "$(stat -c %s "$agent")" = "$upload_size" ] || finish failed "the upload of the agent was cut short"
  chmod 755 "$agent"
  said=$(cd "$staging" && try_agent) ||
    finish cannot-run "$(printf %s "${said:-it fails without a message}" | sed "s|$staging/||g" | tail -n 3);
      it takes a static build for $(uname -m), which scripts/build-agent makes and \`muster release add\` registers"
}

# edit_keys add|remove
edit_keys() {
  home=$(getent passwd "$user" | cut -d: -f6)
  [ -n "$home" ] || { echo "$user has no home directory" && return 1; }
  file='' rest=$keys_path
  while [ -n "$rest" ]; do
    case $rest in
      %h*) file=$file$home rest=${rest#??} ;;
      %u*) file=$file$user rest=${rest#??} ;;
      %U*) file=$file$(id -u "$user") rest=${rest#??} ;;
      %%*) file=$file% rest=${rest#??} ;;
      *) file=$file${rest%"${rest#?}"} rest=${rest#?} ;;
    esac
  done
  case $file in /*) ;; *) file=${home%/}/${file#\~/} ;; esac

  directory=$(dirname "$file")
  until [ -d "$directory" ]; do directory=$(dirname "$directory"); done
  # Root writes only in a directory that is root's alone. Anywhere else the user's own rights decide, so that a link
  # planted there leads nowhere that the user could not write anyway.
  if [ "$(id -u "$user")" = 0 ]; then
    printf %s "$keys_script" | sh -s "$1" "$file" "$public_key" 077
  elif cd -P "$directory" && [ "$PWD" = "$directory" ] && [ -n "$(find . -maxdepth 0 -user 0 ! -perm /022)" ]; then
    # sshd reads the file with the user's rights.
    printf %s "$keys_script" | sh -s "$1" "./${file#"$directory"}" "$public_key" 022
  else
    cd / && printf %s "$keys_script" | sudo -n -u "$user" sh -s "$1" "$file" "$public_key" 077
  fi
}

install_agent() {
  printf '%s\n' "$token" | timeout 280 "$agent" install --join-file -
}

inspect() {
  if read_marker; then say_marker; fi
  if [ -e "$state/identity.json" ]; then say identity yes; fi
  say machine "$(uname -m)"
  say hostname "$(uname -n)"
  if [ -d /run/systemd/system ] && [ -s "$installed" ]; then
    must "ask systemd about the agent" systemctl show -p LoadState -p SubState "$unit"
    case $said in
      *LoadState=not-found*) ;;
      *SubState=running* | *SubState=start* | *SubState=reload*) say agent running ;;
      *) say agent dead ;;
    esac
  fi
}

install() {
  is_claimed
  [ -d /run/systemd/system ] || finish cannot-run "the machine does not run systemd"
  receive_agent
  # Taken after the upload, so that a connection that hangs cannot hold it.
  take_lock
  is_claimed || must "write $marker" write_marker
  must "add the maintenance key to $keys_path of $user" edit_keys add
  must "install the agent" install_agent
}

release() {
  agent=$installed
  if is_claimed && [ "$upload_size" != 0 ]; then receive_agent; fi
  take_lock
  if is_claimed; then
    if [ -s "$agent" ] && try_agent >/dev/null; then
      must "uninstall the agent" timeout 280 "$agent" uninstall ${keep_files:+--keep-files}
    elif [ -e "$agent" ] || [ -e "$state" ] || systemctl cat "$unit" >/dev/null 2>&1; then
      finish needs-agent "its agent is gone, and there is none for $(uname -m) to clean up with; \`muster release add\` registers one"
    fi
    must "remove $marker" remove_marker
  fi
  # Last, because it may be the only way in for a second attempt.
  must "remove the maintenance key from $keys_path of $user" edit_keys remove
}

trap clean_up EXIT
trap 'exit 1' HUP INT PIPE TERM
say began ''
case $errand in
  inspect) inspect ;;
  install) install ;;
  release) release ;;
esac
finish 'done'
