"""The command `lowprec`."""

import importlib.metadata
import sys

USAGE = "usage: lowprec finetune FLAGS, which `lowprec finetune --help` lists; or lowprec --version"


def main() -> None:
    match sys.argv[1:]:
        case ["finetune", *arguments]:
            finetune(arguments)
        case ["--version"]:
            print("lowprec", importlib.metadata.version("lowprec"))
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            sys.exit(USAGE)


def finetune(arguments: list[str]) -> None:
    # transformers imports PyTorch if it is installed, which takes seconds and hundreds of MB. Under
    # OMP_PROC_BIND it also binds this process, and so the training, to one core.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from lowprec_finetune import command

        command.main(arguments)
    except ModuleNotFoundError as fault:
        sys.exit(f"finetune: it needs {fault.name}; install lowprec with its extra [finetune]")


if __name__ == "__main__":
    main()
