fn main() -> std::process::ExitCode {
    eitri::commands::main()
}
