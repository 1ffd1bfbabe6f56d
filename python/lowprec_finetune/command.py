"""`lowprec finetune`: fetches a model, tokenizes the data, and has the C++ program train."""

import signal
import subprocess
import sys
from datetime import datetime

from lowprec_finetune.flags import parse_flags
from lowprec_finetune.preparation import Preparation
from lowprec_finetune.pretrained import quieten_libraries
from lowprec_finetune.prompts import continuation
from lowprec_finetune.scratch import scratch_folder
from lowprec_finetune.terminal import Refused, printable, say
from lowprec_finetune.training import Training


def answer_prompts(given: Preparation) -> None:
    encoder = given.load_tokenizer(datetime.now())
    given.set_prompts(given.own_prompts(encoder, given.flags.plain_text))
    given.fetch_weights()
    details = given.choice_of(given.flags.precision[0]) | {"end_tokens": given.model.end_tokens()}
    for prompt, written in zip(given.job["prompts"], given.ask("generate", details), strict=True):
        say(printable(continuation(encoder.tokenizer, prompt, written)))


def main(arguments: list[str]) -> None:
    quieten_libraries()
    try:
        flags = parse_flags(arguments)
        with scratch_folder() as scratch:
            given = Preparation(flags, scratch)
            Training(given).run() if flags.data else answer_prompts(given)
    except (Refused, OSError) as fault:
        sys.exit(f"finetune: {fault}")
    except subprocess.CalledProcessError as fault:
        # A program that refuses has said why.
        code = fault.returncode
        sys.exit(1 if code == 1 else f"finetune: {fault.cmd[0]} ended with status {code}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
