fn main() -> std::process::ExitCode {
    slabwise::cli::main()
}
