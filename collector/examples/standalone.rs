//! The same program as `profcol`. `scripts/static` links this one statically, and so leaves that one alone.

fn main() -> std::process::ExitCode {
    profcol::run(profcol::components())
}
