# shellcheck shell=bash
# What `--remote` runs on the login node. It travels with each call: only Retorta has to be set up there.
#   FUNCTION FOLDER [ARGUMENT...]
notes=.retorta-remote

refuse() { echo "retorta: $1" >&2; exit 2; }

enter() {
  local folder=${1/#\~\//}
  PATH=$PATH:$HOME/.local/bin
  type -P retorta >/dev/null ||
    refuse "Retorta is not set up on $HOSTNAME: log in, clone it, and run \`./retorta env +cluster=NAME\` once."
  { cd && mkdir -p -- "$folder/$notes" && cd -- "$folder"; } ||
    refuse "Cannot work in $1 on $HOSTNAME: choose another folder with cluster.remote_dir=."
}

# The record of what was sent; then size, time and name of those files named on stdin that exist.
inventory() {
  cat "$notes/sent.json" 2>/dev/null
  printf '\0'
  xargs -0 -r stat --printf '%s %Y %n\0' -- 2>/dev/null || true
}

# Sets `draft` to a folder that goes when this shell ends, or else a day later.
make_draft() {
  find "$notes" -maxdepth 1 -name 'draft.*' -mtime +0 -exec rm -rf {} +
  draft=$(mktemp -d "$notes/draft.XXXXXX") || exit 2
  trap 'rm -rf "$draft"' EXIT
  trap 'exit 2' HUP PIPE TERM
}

# A tar on stdin. Nothing of it is used unless all of it arrives: its last member says so.
receive() {
  local name
  make_draft
  if ! tar -x --no-same-owner --warning=no-timestamp -C "$draft" || [[ ! -f $draft/end ]]; then
    refuse "The files did not arrive whole in $PWD: check the free space there, and repeat the command."
  fi
  xargs -0 -r rm -f -- <"$draft/deleted"
  while IFS= read -rd '' name; do
    # Renamed, so that a job which is reading the old file keeps it.
    { mkdir -p -- "$(dirname -- "$name")" && mv -fT -- "$draft/files/$name" "$name"; } || exit 2
  done <"$draft/changed"
  mv -f "$draft/sent.json" "$notes/sent.json"
}

# A command that changes nothing. It ends with the connection, which shows as the end of stdin.
look() {
  PYTHONUNBUFFERED=1 retorta "$@" </dev/null &
  local pid=$!
  { cat; kill "$pid"; } <&0 &>/dev/null &
  wait "$pid"
}

# act ID WORD...: a command that outlives the connection. Asked for again while it runs, it is only followed.
act() {
  [[ -s $notes/command.$1/status ]] && rm -rf "$notes/command.$1"
  act_once "$@"
}

# The same, and not started again after its end either: a second submission could be a second run.
act_once() {
  local record=$notes/command.$1 host pid
  if mkdir "$record" 2>/dev/null; then
    : >"$record/out"
    : >"$record/err"
    # With job control it gets a process group of its own, and does not ignore SIGINT.
    # shellcheck disable=SC2016  # the inner shell expands these
    (
      set -m
      PYTHONUNBUFFERED=1 nohup bash -c 'echo "$HOSTNAME $$" >"$0/pid"; retorta "$@"; echo $? >"$0/status"' \
        "$record" "${@:2}" </dev/null >>"$record/out" 2>>"$record/err" &
    )
  else
    echo "retorta: This command was started before and its connection was lost; here is how it went." >&2
  fi
  for _ in {1..100}; do [[ -s $record/pid ]] && break; sleep 0.1; done
  read -r host pid <"$record/pid"
  if [[ $host == "$HOSTNAME" && ! -s $record/status ]] && grep -qsF "command.$1" "/proc/$pid/cmdline"; then
    tail -c +1 -f -s 0.1 --pid="$pid" "$record/err" >&2 &
    tail -c +1 -f -s 0.1 --pid="$pid" "$record/out"
    wait
  else
    cat "$record/err" >&2
    cat "$record/out"
  fi
  [[ -s $record/status ]] ||
    refuse "The command did not end here (it began on ${host:-no node}): see with \`status --remote\` what it did before you repeat it."
  exit "$(<"$record/status")"
}

# forget ID: the command's end has reached the user, or they have interrupted it.
forget() {
  local record=$notes/command.$1 host pid
  if [[ ! -s $record/status ]] && read -r host pid <"$record/pid" && grep -qsF "command.$1" "/proc/$pid/cmdline"; then
    kill -INT -- "-$pid"
  fi
  rm -rf "$record"
} 2>/dev/null

pack() { tar -c --dereference --hard-dereference -C "$(dirname -- "$1")" -- "$(basename -- "$1")"; }

hand_over() { make_draft && mv -- "$1" "$draft" && pack "$draft/$(basename -- "$1")"; }

# The draft goes when this shell ends.
discard() { make_draft && mv -- "$@" "$draft"; }
