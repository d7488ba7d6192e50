#!/bin/sh
# add|remove FILE PUBLIC-KEY UMASK: edits an authorized_keys file, and keeps its other lines, its mode and its owner.
set -eu
file=$2
umask "$4"
# The remark tells our line from a copy of the key that an operator put there, which is theirs to remove.
line="$3 (added by Muster)"

add() {
  blob=$(printf %s "$line" | cut -d ' ' -f 2)
  if [ -f "$file" ] && grep -av '^[[:space:]]*#' "$file" | grep -qF "$blob"; then return; fi
  if [ -e "$file" ] && [ ! -f "$file" ]; then echo "$file is not a regular file" && exit 1; fi
  mkdir -p "$(dirname "$file")"
  unfinished=$(tail -c 1 "$file" 2>/dev/null || true)
  printf "${unfinished:+\\n}%s\n" "$line" >>"$file"
  if command -v restorecon >/dev/null; then restorecon "$(dirname "$file")" "$file" || true; fi
  sync "$file" "$(dirname "$file")"
}

other_lines() {
  grep -avxF "$line" "$1" || [ $? = 1 ]
}

remove() {
  if [ ! -f "$file" ] || ! grep -qxF "$line" "$file"; then return; fi
  if [ -L "$file" ]; then file=$(readlink -f "$file"); fi
  if draft=$(mktemp "$file.XXXXXX" 2>/dev/null); then
    trap 'rm -f "$draft"' EXIT
    cp -p "$file" "$draft"
    other_lines "$file" >"$draft"
    sync "$draft"
    mv -f "$draft" "$file"
  else
    # The directory takes no draft. The x keeps the shell from dropping the last newlines.
    rest=$(other_lines "$file" && echo x)
    printf %s "${rest%x}" >"$file"
  fi
  sync "$file" "$(dirname "$file")"
}

case $1 in
  add) add ;;
  remove) remove ;;
esac
