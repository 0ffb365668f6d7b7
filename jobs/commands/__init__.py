"""One module a command, each with `main(arguments) -> exit code`. None imports another."""
