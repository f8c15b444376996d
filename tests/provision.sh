# Sourced by the scripts that need more than Rust. Each function installs only what is missing.

cache=${MUSTERPOINT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/musterpoint}
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}

# need_debian PACKAGE...
need_debian() {
    local package missing=() sudo=()
    if ! command -v dpkg-query >/dev/null; then
        echo "not Debian: assuming that the equivalents of $* are installed" >&2
        return
    fi
    for package; do
        dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    # One script at a time, since apt fails if another holds its lock.
    local locked=(flock --close "$root/tests/provision.sh" "${sudo[@]}")
    "${locked[@]}" apt-get update -qq
    "${locked[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}"
}

# need_python ENVIRONMENT PIP_ARGUMENT...: fills $cache/ENVIRONMENT
need_python() {
    local environment=$cache/$1
    shift
    if ! "$environment/bin/python" -m pip --version >/dev/null 2>&1; then
        python3 -c 'import ensurepip' 2>/dev/null || need_debian python3-venv
        python3 -m venv --clear "$environment"
    fi
    "$environment/bin/python" -m pip install --quiet "$@"
}

# need_conda ENVIRONMENT PACKAGE...: fills $cache/ENVIRONMENT from conda-forge
need_conda() {
    local environment=$cache/$1
    shift
    [ "$(cat "$environment/.packages" 2>/dev/null)" != "$*" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "installing $* needs micromamba on the PATH" >&2
        return 1
    fi
    rm -rf "$environment"
    micromamba create --quiet --yes --prefix "$environment" --channel conda-forge "$@"
    echo "$*" >"$environment/.packages"
}

# [suite=SUITE] need_debian_files NAME PACKAGE...: unpacks them into $cache/NAME, so that no service is started
need_debian_files() (
    files=$cache/$1
    shift
    [ "$(cat "$files/.packages" 2>/dev/null)" != "$*" ] || return 0
    rm -rf "$files" && mkdir -p "$files" && cd "$files"
    apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)")
    if [ -n "${suite:-}" ]; then
        # From this machine's own mirror, with lists of its own, so that the system's stay as they are.
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sort -u | sed -n 1p)
        mkdir -p apt/lists/partial
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >apt/sources.list
        apt+=(-o Dir::Etc::SourceList="$files/apt/sources.list" -o Dir::Etc::SourceParts=-)
        apt+=(-o Dir::State::Lists="$files/apt/lists" -o Dir::Cache="$files/apt")
        "${apt[@]}" update
    fi
    "${apt[@]}" download "$@"
    for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
    rm -rf apt
    echo "$*" >.packages
)

# need_wheel PROFILE: builds this checkout's wheel, and installs it into the folder $target/wheel-PROFILE
need_wheel() {
    need_python tools maturin
    rm -rf "$target/wheel-$1"
    # Apart from the programs that other tests may be running.
    CARGO_TARGET_DIR=$target/install MATURIN_PEP517_ARGS="--profile $1" PATH=$cache/tools/bin:$PATH \
        "$cache/tools/bin/pip" install --quiet --no-build-isolation --no-deps --target "$target/wheel-$1" "$root"
}

# need_optimised: builds this checkout's command in release mode, as $MUSTERPOINT_OPTIMISED
need_optimised() {
    cargo build --quiet --release --manifest-path "$root/Cargo.toml" -p musterpoint-cli
    export MUSTERPOINT_OPTIMISED=$target/release/musterpoint
}
