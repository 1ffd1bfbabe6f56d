"""Shows what the program reports, and gathers its results."""

import math
import shutil
import statistics
import sys
import time
from typing import Any

from tqdm import tqdm

from lowprec_finetune.program import Job
from lowprec_finetune.prompts import continuation
from lowprec_finetune.samples import Samples
from lowprec_finetune.terminal import say, say_quoted, show
from lowprec_finetune.tokens import Tokenizer


def is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def clear_bar() -> None:
    if is_terminal():
        show("\r\033[K", sys.stderr)


class Bar:
    """One line that is redrawn on a terminal, and a line now and then elsewhere."""

    def __init__(self, label: str, start: int, end: int) -> None:
        self.label, self.start, self.end = label, start, end
        self.began = time.monotonic()
        self.shown = -math.inf

    def show(self, done: int, loss: float) -> None:
        now = time.monotonic()
        line = tqdm.format_meter(
            done,
            self.end,
            now - self.began,
            ncols=min(shutil.get_terminal_size().columns - 1, 79),
            ascii=" #",
            prefix=self.label,
            bar_format="{desc} {n}/{total} |{bar}| loss " + f"{loss:.3f}" + ", {remaining} left",
            initial=self.start,
        )
        if is_terminal():
            show(f"\r{line}\033[K", sys.stderr)
        elif now - self.shown > 10:
            show(line + "\n", sys.stderr)
            self.shown = now


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 2):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


class Progress:
    def __init__(self, job: Job, samples: Samples, tokenizer: Tokenizer) -> None:
        self.job, self.samples, self.tokenizer = job, samples, tokenizer
        self.result: dict[str, Any] = {key: job[key] for key in ("precision", "policy", "context")}
        self.result |= {"steps": 0, "history": [], "validations": []}
        self.result["samples"] = [
            {"prompt": tokenizer.decode(each["tokens"])} for each in job["prompts"]
        ]
        self.bar = Bar("validating", 0, len(samples.validation))
        self.has_estimated = False

    def take(self, event: dict[str, Any]) -> None:
        loss = math.nan if event.get("loss") is None else event["loss"]
        history = self.result["history"]
        match event.pop("event"):
            case "resumed":
                self.result["steps"] = event["step"]
                how = "" if event["is_exact"] else ", with some state converted, reset or changed"
                if not self.job["is_same_run"]:
                    how += ", with other data or flags than before"
                say(f"Going on from step {event['step']}{how}.")
            case "validating" if not history and event["done"] < self.bar.end:
                self.bar.show(event["done"], loss)
            case "validated":
                self.result["validations"].append(event)
                clear_bar()
                if history:
                    say(f"Validation loss at step {event['step']}: {loss:.4f}")
            case "step":
                event["tokens"] = int(self.samples.training["length"][event["samples"]].sum())
                history.append(event)
                self.estimate_time(event["step"])
                self.bar.show(event["step"], loss)
            case "before" | "after" as when:
                self.result.setdefault("first_validation_loss", event["loss"])
                self.result |= {"validation_loss": event["loss"], "kept_step": event["step"]}
                is_last = (
                    when == "before" or event["step"] == self.result["validations"][-1]["step"]
                )
                which = "" if is_last else f", with the best weights, of step {event['step']}"
                say(f"Validation loss {when}: {loss:.4f}{which}")
                self.show_samples(when, event["written"])
                self.bar = Bar("step", self.result["steps"], self.job["steps"])
            case "failed":
                clear_bar()
                for what, cause in event["failures"].items():
                    say(f"{what} was not written, and the run goes on: {cause}")
            case "end":
                clear_bar()
                self.result |= {"steps": event.pop("step")} | event | self.speed()

    def estimate_time(self, step: int) -> None:
        """The first step allocates, so a few more are awaited unless they are slow."""
        history = self.result["history"]
        if self.has_estimated or (len(history) < 4 and sum(s["ms"] for s in history) < 8000):
            return
        self.has_estimated = True
        timed = history[1:] or history
        seconds_a_token = sum(s["ms"] for s in timed) / sum(s["tokens"] for s in timed) / 1000
        tokens_in_step = self.job["samples_in_step"] * self.samples.training["length"].mean()
        left = seconds_a_token * tokens_in_step * (self.job["steps"] - step)
        if step < self.job["steps"]:
            clear_bar()
            say(f"The other {self.job['steps'] - step:,} steps will take about {in_words(left)}.")

    def show_samples(self, when: str, written: list[list[int]]) -> None:
        for prompt, tokens, sample in zip(
            self.job["prompts"], written, self.result["samples"], strict=True
        ):
            sample[when] = continuation(self.tokenizer, prompt, tokens)
            start, end = sample["prompt"][:-120], sample["prompt"][-120:]
            say_quoted(f"A sample {when}:", f"{start and '(...) '}{end}[[{sample[when]}]]")

    def speed(self) -> dict[str, Any]:
        history = self.result["history"]
        rates = [1000 * step["tokens"] / step["ms"] for step in history]
        return {
            "step_ms": statistics.median([step["ms"] for step in history] or [0]),
            "tokens_per_second": statistics.median(rates or [0]),
            "skipped_steps": sum(not step["applied"] for step in history),
        }


def summary(run: dict[str, Any], overrides: dict[str, str]) -> str:
    name = run["precision"] + "".join(f" --{member} {each}" for member, each in overrides.items())
    skipped = f" ({run['skipped_steps']} skipped)" if run["skipped_steps"] else ""
    peak = f", {run['peak_rss_mib']:.0f} MiB at most" if run["peak_rss_mib"] else ""
    return (
        f"{name} on {run['runs_on']}: {len(run['history'])} steps{skipped} of "
        f"{run['step_ms']:.0f} ms, {run['tokens_per_second']:.0f} tokens/s{peak}"
    )
