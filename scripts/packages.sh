# shellcheck shell=bash
# What the scripts share: running as root, and installing Debian or Ubuntu packages.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -E env PATH="$PATH" HOME="$HOME" "$@"; fi
}

install_missing() {
    local missing=() package
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    echo "Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

build_release() {
    install_missing build-essential clang
    cargo build --release --locked
}

TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export TARGET
