eitri_runtime::install_allocator!();

fn main() -> std::process::ExitCode {
    eitri::commands::main()
}
