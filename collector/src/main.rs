fn main() -> std::process::ExitCode {
    profcol::run(profcol::components())
}
