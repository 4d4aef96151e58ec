# shellcheck shell=bash
# Creating and updating a conda environment from a file of envs/. It is bash, as it must also run where
# there is no Python yet. Source it with the cluster's modules loaded and `conda` defined.
#
# Retorta leaves its marks in an environment's conda-meta/:
#   retorta-created     Retorta made the environment, and so may change it
#   retorta-unfinished  the host and pid of a build that has not ended
#   retorta-built.yml   the file of the last build that did

# shellcheck source=launcher/environments/yaml.sh
source "${BASH_SOURCE[0]%/*}/yaml.sh"

refuse() { echo "retorta: $1" >&2; exit "${2:-2}"; }

# The folders in which an environment is found by its name, in the order of the search.
environment_folders() {
  conda info --json | sed -En '/"envs[_ ]dir(ectorie)?s": \[/,/\]/s/^ *"(\/.*)",?$/\1/p' | grep . ||
    echo "${MAMBA_ROOT_PREFIX:-$HOME/micromamba}/envs"
}

# find_prefix NAME FOLDER...
find_prefix() {
  local folder
  for folder in "${@:2}"; do
    [[ -d $folder/$1/conda-meta ]] && echo "$folder/$1" && return
  done
  return 1
}

# new_prefix NAME FOLDER...
new_prefix() {
  local folder
  for folder in "${@:2}"; do
    mkdir -p "$folder" 2>/dev/null && [[ -w $folder ]] && echo "$folder/$1" && return
  done
  refuse "None of conda's folders for environments can be written (${*:2}): name one in CONDA_ENVS_PATH."
}

# Sets conda_specs and pip_specs.
read_specs() {
  local entry
  conda_specs=() pip_specs=()
  while IFS= read -r entry; do
    [[ $entry == conda-forge || $entry == nodefaults ]] ||
      refuse "$1 names the channel $entry, but only conda-forge is used: remove it, and take its packages from pip."
  done < <(yaml_values "$1" channels)
  while IFS= read -r entry; do
    case $entry in
      "pip: "*) pip_specs+=("${entry#pip: }") ;;
      conda-forge::*) conda_specs+=("$entry") ;;
      -* | *::* | */*) refuse "$1 lists $entry, which is not a package of conda-forge: remove it, or take it from pip." ;;
      *) conda_specs+=("$entry") ;;
    esac
  done < <(yaml_values "$1" dependencies)
  ((${#conda_specs[@]})) || refuse "$1 lists no packages: put python and the others under 'dependencies:', one a line."
  ((${#pip_specs[@]} == 0)) || conda_specs+=(pip)
}

# pip_install PREFIX FILE [FLAG...]: paths start at the file's folder, as they do for conda.
pip_install() (
  cd "$(dirname "$2")" || exit
  requirements=$(mktemp) || exit
  trap 'rm -f "$requirements"' EXIT
  for entry in "${pip_specs[@]}"; do
    [[ $entry =~ ^(-[rc])\ +([^/].*) ]] && entry="${BASH_REMATCH[1]} \"$PWD/${BASH_REMATCH[2]}\""
    echo "$entry"
  done >"$requirements"
  # Otherwise pip would count what it finds in ~/.local or on PYTHONPATH as installed.
  env -u PYTHONPATH -u PIP_USER PATH="$1/bin:$PATH" "$1/bin/python" -s -m pip install \
    --disable-pip-version-check --no-input --requirement "$requirements" "${@:3}"
)

# already_serves PREFIX FILE: whether an environment made by hand has all that the file asks for.
already_serves() {
  local entry said
  for entry in "${conda_specs[@]}"; do
    compgen -G "$1/conda-meta/${entry%%[ =<>!~]*}-[0-9]*.json" >/dev/null || return
  done
  "$1/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || return
  ((${#pip_specs[@]})) || return 0
  said=$(pip_install "$1" "$2" --dry-run --no-index 2>&1) && [[ $said != *"Would install"* ]]
}

# install_into PREFIX FILE
install_into() {
  local meta=$1/conda-meta host pid installer=conda
  if [[ -f $meta/retorta-unfinished ]]; then
    read -r host pid <"$meta/retorta-unfinished"
    if [[ $host == "$HOSTNAME" && $pid != "$$" ]] && kill -0 "$pid" 2>/dev/null; then
      refuse "Process $pid is building $1 right now: wait for it to end."
    fi
    if [[ $host != "$HOSTNAME" && $(find "$meta/retorta-unfinished" -mmin -60) ]]; then
      refuse "$host began to build $1 within the hour: wait for it, or if it has ended, repeat the command there."
    fi
    if [[ -f $meta/retorta-created && ! -f $meta/retorta-built.yml ]]; then
      echo "The first build of $1 did not finish, so it starts again."
      rm -rf "$1"
    fi
  fi
  if [[ ! -d $meta ]]; then
    [[ -z $(ls -A "$1" 2>/dev/null) ]] || refuse "$1 holds files, but no conda environment: move it away."
    # Marked before conda starts, so that whatever an interruption leaves is known to be Retorta's.
    mkdir -p "$meta" || refuse "Cannot make $1: choose another folder."
    touch "$meta/retorta-created" "$meta/history"
    echo '{"env_vars": {"PYTHONNOUSERSITE": "1"}}' >"$meta/state"
  fi
  echo "$HOSTNAME $$" >"$meta/retorta-unfinished" || refuse "You may not write to $1: drop --in-place."

  # mamba solves in seconds what takes an old conda minutes.
  [[ $(type -P mamba) ]] && installer=$(type -P mamba)
  local again="mend what it reports above, such as a full disk, and repeat the command."
  echo "Building $1 from $2. A first build with torch takes minutes, and up to 8 GB."
  CONDA_NOTIFY_OUTDATED_CONDA=false "$installer" install --yes --prefix "$1" \
    --override-channels --channel conda-forge "${conda_specs[@]}" || refuse "conda failed: $again" 1
  if ((${#pip_specs[@]})); then
    # A cache would take another 4 GB of a home's quota.
    pip_install "$1" "$2" --no-cache-dir --no-warn-script-location | sed -u '/^Requirement already satisfied/d'
    ((PIPESTATUS[0] == 0)) || refuse "pip failed: $again" 1
  fi
  cat "$2" >"$meta/retorta-built.yml" && rm "$meta/retorta-unfinished"
}

# build_environment NAME_OR_FOLDER FILE create|update [--in-place]: sets `prefix` to what jobs will get.
# `create` leaves alone what was built from this very file, and `update` installs whatever has gone missing since.
build_environment() {
  local name=$1 file=$2 action=$3 in_place=${4-} folders=()
  type conda &>/dev/null ||
    refuse "There is no conda, mamba or micromamba: load the module that has one, or name a cluster whose file does."
  read_specs "$file"
  if [[ $name == */* ]]; then
    prefix=$name
  else
    mapfile -t folders < <(environment_folders)
    prefix=$(find_prefix "retorta-$name" "${folders[@]}" || find_prefix "$name" "${folders[@]}" ||
      new_prefix "$name" "${folders[@]}") || exit
  fi
  if [[ $action == create && ! -f $prefix/conda-meta/retorta-unfinished && -f $prefix/conda-meta/retorta-built.yml &&
    $(<"$file") == "$(<"$prefix/conda-meta/retorta-built.yml")" ]]; then
    echo "$prefix is up to date."
    return
  fi
  if [[ -d $prefix/conda-meta && ! -f $prefix/conda-meta/retorta-created && -z $in_place ]]; then
    if [[ ! -f $prefix/conda-meta/retorta-unfinished ]] && already_serves "$prefix" "$file"; then
      echo "$prefix, which Retorta did not create, has all that is needed and stays as it is."
      return
    fi
    [[ $name != */* && ${prefix##*/} == "$name" ]] ||
      refuse "Retorta did not create $prefix: add --in-place to install into it, or choose another environment."
    echo "$prefix lacks packages, but Retorta did not create it, so it stays as it is (--in-place would change it)."
    echo "Jobs with env=$name will use retorta-$name instead."
    prefix=$(new_prefix "retorta-$name" "${folders[@]}") || exit
  fi
  install_into "$prefix" "$file" || refuse "Cannot write to $prefix: free some space, and repeat the command." 1
  echo "$prefix is ready."
}
