"""How long a run is, its learning rates, and when it validates."""

import argparse
import math
from dataclasses import dataclass, replace

from lowprec_finetune.resuming import Checkpoint
from lowprec_finetune.samples import Samples
from lowprec_finetune.terminal import Refused, say

# docs/performance.md has the measurements behind these.
EPOCHS = 1
RATE = 1e-4
RATE_OF_ADAPTERS = 2e-3  # up to an alpha of 8, because their effect grows with it


@dataclass
class Plan:
    """A run may stop before `steps`, which is where a decay reaches zero."""

    steps: int
    schedule: str
    lr: float
    warmup: int
    validate_every: int

    def summary(self, steps: int, epochs: float) -> str:
        warming = f", after {self.warmup:,} of warm-up" if self.warmup else ""
        decay = "constant" if self.schedule == "constant" else f"with a {self.schedule} decay"
        return (
            f"{steps:,} steps are {epochs:.3g} {'epoch' if f'{epochs:.3g}' == '1' else 'epochs'}. "
            f"The learning rate is {self.lr:.3g}, {decay}{warming}."
        )


def validation_interval(flags: argparse.Namespace, samples: Samples, steps: int) -> int:
    """Up to ten validations, which together take about a tenth as long as the training. A token
    takes 0.4 times as long to validate as to train on, and keeping the weights takes about as long
    as 2,000 tokens. Small sets overfit soonest, so there is one in each epoch, and one halfway."""
    epoch = len(samples.training) / flags.samples_in_step
    share = (samples.validation["inputs"].sum() + 2000) / samples.training["inputs"].sum()
    return math.ceil(max(steps / 10, min(4 * share * epoch, epoch, steps / 2)))


def new_plan(flags: argparse.Namespace, samples: Samples, steps: int) -> Plan:
    warmup = 0 if flags.schedule == "constant" else min(steps // 10, 100)
    lr = RATE_OF_ADAPTERS * math.sqrt(8 / max(flags.lora_alpha, 8)) if flags.lora else RATE
    return Plan(steps, "linear", lr, warmup, validation_interval(flags, samples, steps))


def make_plan(
    flags: argparse.Namespace, samples: Samples, checkpoint: Checkpoint | None
) -> tuple[Plan, int]:
    """Also returns the step at which this run ends."""

    def steps_of(epochs: float) -> int:
        return math.ceil(epochs * len(samples.training) / int(flags.samples_in_step))

    asked = flags.steps if flags.epochs is None else steps_of(flags.epochs)
    keys = ("schedule", "lr", "warmup", "validate_every")
    given = {key: value for key in keys if (value := getattr(flags, key)) is not None}
    if not checkpoint:
        steps = steps_of(EPOCHS) if asked is None else asked
        return replace(new_plan(flags, samples, steps), **given), steps

    if checkpoint.settings.plan:
        plan = Plan(**checkpoint.settings.plan)
    else:  # Release 0.2 stored no plan, and had these defaults.
        steps = min(3 * steps_of(1), 200)
        interval = validation_interval(flags, samples, asked or steps)
        plan = Plan(steps, "constant", 1e-4 if flags.lr is None else flags.lr, 0, interval)
    if asked is None and checkpoint.step >= plan.steps and not flags.out:
        raise Refused(
            f"{checkpoint.path} is at step {checkpoint.step}; give --steps, which counts those too"
        )
    steps = plan.steps if asked is None else asked
    for key, value in given.items():
        if value != (own := getattr(plan, key)):
            say(f"It goes on with --{key.replace('_', '-')} {value} in place of {own}.")
    plan = replace(plan, **given)
    if steps > plan.steps and plan.schedule != "constant":
        say(f"Its decay was to end at step {plan.steps}, and is stretched to step {steps}.")
    return replace(plan, steps=max(steps, plan.steps)), steps
