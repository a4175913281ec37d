# shellcheck shell=bash
# The programs that the linters and tests run. What the system lacks goes under the target directory.

TOOLS=$TARGET/integration
PATH=$TOOLS/venv/bin:$PATH:/usr/sbin:$TOOLS/rust/bin

install_test_tools() {
    install_missing build-essential clang clang-format clang-tidy shellcheck python3 python3-venv python3-dev openssl curl \
        qemu-system-x86 busybox-static cpio debian-archive-keyring util-linux lld musl-tools
    command -v go >/dev/null || install_missing golang-go
    if ! bpftool version >/dev/null 2>&1; then
        if grep -qi ubuntu /etc/os-release; then
            install_missing "linux-tools-$(uname -r)"
        else
            install_missing bpftool
        fi
    fi
    if ! cargo clippy --version >/dev/null 2>&1 || ! cargo fmt --version >/dev/null 2>&1; then
        rustup component add clippy rustfmt ||
            micromamba create -q -y -p "$TOOLS/rust" -c conda-forge "rust=$(rustc --version | cut -d' ' -f2)"
    fi
    [ -d "$TOOLS/venv" ] || /usr/bin/python3 -m venv "$TOOLS/venv"
    pip install -q -r integration/requirements.txt ./sdk/python
}
