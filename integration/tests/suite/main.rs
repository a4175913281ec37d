//! Tests of the release binary. Those that profile do so in namespaces of their own, or in a guest.

mod chains;
mod commands;
mod export;
mod record;

fn main() -> std::process::ExitCode {
    let mut suite = profcol_integration::Suite::default();
    for add in [chains::add, commands::add, export::add, record::add] {
        add(&mut suite);
    }
    suite.run()
}
