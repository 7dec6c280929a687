fn main() -> std::process::ExitCode {
    eitri::cli::main()
}
