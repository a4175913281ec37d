# shellcheck shell=bash
# Building for another architecture.

OWN_ARCHITECTURE=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')

# Where the files for an architecture go.
dist_of() {
    if [ "$1" = "$OWN_ARCHITECTURE" ]; then echo "$TARGET/dist"; else echo "$TARGET/dist/$1"; fi
}

# For where rustup cannot add the standard library. Debian's fits only Debian's compiler.
use_debians_rust() {
    local directory=$TARGET/cross/rust-for-$1
    if [ ! -x "$directory/rustc" ]; then
        install_missing debian-archive-keyring
        scripts/unpack-debian bookworm-security "$OWN_ARCHITECTURE" "$directory" rustc-web
        scripts/unpack-debian bookworm-security "$1" "$directory/std" --alone libstd-rust-web-dev
        ln -sfr "$directory"/std/usr/lib/rustlib/*-linux-gnu "$directory/usr/lib/rustlib"
        printf '#!/bin/sh\nLD_LIBRARY_PATH=%q exec %q --sysroot %q "$@"\n' \
            "$directory/usr/lib:$directory/usr/lib/$(uname -m)-linux-gnu" "$directory/usr/bin/rustc" "$directory/usr" >"$directory/rustc"
        chmod +x "$directory/rustc"
    fi
    export RUSTC=$directory/rustc
}

# Makes cargo build for amd64 or arm64, and sets $RELEASE to where its output goes.
build_for() {
    local machine
    case $1 in
    amd64) machine=x86_64 ;;
    arm64) machine=aarch64 ;;
    *) echo "The architecture is amd64 or arm64, and not $1." >&2 && exit 2 ;;
    esac
    install_missing build-essential clang
    export RELEASE=$TARGET/release
    [ "$1" != "$OWN_ARCHITECTURE" ] || return 0
    install_missing "gcc-${machine/_/-}-linux-gnu" "libc6-dev-$1-cross"
    export CARGO_BUILD_TARGET=$machine-unknown-linux-gnu CARGO_TARGET_DIR=$TARGET/cross
    export "CARGO_TARGET_${machine^^}_UNKNOWN_LINUX_GNU_LINKER=$machine-linux-gnu-gcc"
    RELEASE=$CARGO_TARGET_DIR/$CARGO_BUILD_TARGET/release
    if [ -x "$TARGET/cross/rust-for-$1/rustc" ]; then
        use_debians_rust "$1"
    elif [ ! -d "$(rustc --print target-libdir --target "$CARGO_BUILD_TARGET")" ]; then
        rustup target add "$CARGO_BUILD_TARGET" || use_debians_rust "$1"
    fi
}
