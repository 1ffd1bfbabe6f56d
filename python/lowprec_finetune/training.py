"""A run of training, from the data to the saved model."""

import contextlib
import json
import signal
import sys
import zlib
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from lowprec_finetune.data import Corpus, read_corpus
from lowprec_finetune.export import Export
from lowprec_finetune.host import free_host_bytes
from lowprec_finetune.keeping import Keeper, spare_checkpoints
from lowprec_finetune.model_folder import digest
from lowprec_finetune.outputs import earlier_output, paths_of_run
from lowprec_finetune.plan import make_plan
from lowprec_finetune.policies import overrides
from lowprec_finetune.preparation import Preparation
from lowprec_finetune.program import Job
from lowprec_finetune.progress import Progress, clear_bar, summary
from lowprec_finetune.prompts import HELD_OUT_PROMPTS, show_record, start_of
from lowprec_finetune.resuming import Checkpoint, Settings
from lowprec_finetune.samples import Samples, checksum
from lowprec_finetune.scratch import scratch_folder
from lowprec_finetune.terminal import Refused, say

# The flags that shape the steps, apart from the plan and the policy.
SHAPING = ["batch_size", "gradient_accumulation", "optimizer", "keep_as_stored", "lora"]
SHAPING += ["lora_alpha", "lora_layers", "lora_blocks", "train_tokens", "base"]


class Training:
    def __init__(self, given: Preparation) -> None:
        self.given, self.flags, self.job = given, given.flags, given.job
        flags = self.flags
        adapter = given.saved_adapter.folder if given.saved_adapter else None
        given.ask("check paths", paths_of_run(flags, given.model.folder, adapter))
        given.program.launcher_for(flags.ranks)
        if flags.out:
            earlier_output(flags)

        self.checkpoint = Checkpoint(flags.load) if flags.load else None
        earlier = self.checkpoint.settings if self.checkpoint else Settings(split="random")
        self.settings = replace(earlier, split=flags.split or earlier.split)
        flags.split = self.settings.split
        if self.checkpoint:
            self.job["seed"] = self.checkpoint.seed
            self.checkpoint.check_adapters(flags)
            if flags.lora:  # It has trained those layers, whatever the flags name now.
                given.adapters.layers = earlier.adapted or list(given.adapters.projections)
        self.job["adapted"] = self.settings.adapted = given.adapters.layers
        # A template may print the date, and a run that goes on must have the same tokens.
        now = self.checkpoint.time if self.checkpoint else datetime.now()
        self.encoder = given.load_tokenizer(now)
        if "strftime_now" in str(self.encoder.tokenizer.chat_template):
            self.settings.time = now.isoformat()

        self.samples, is_text = self.read_data()
        self.choose_trained_tokens()
        self.plan, steps = make_plan(flags, self.samples, self.checkpoint)
        self.settings.plan = asdict(self.plan)
        held_out = map(start_of, self.samples.held_out(1 if is_text else HELD_OUT_PROMPTS))
        given.set_prompts(given.own_prompts(self.encoder, is_text) or list(held_out))
        shaping = str([getattr(flags, each) for each in SHAPING]).encode()
        fingerprint = zlib.crc32(shaping, checksum(self.samples.training))
        self.job |= self.samples.paths | {
            "context": self.samples.context,
            "plan": self.settings.plan,
            "steps": steps,
            "micro_batches": flags.gradient_accumulation,
            "end_tokens": given.model.end_tokens() + self.settings.stops,
            "fingerprint": fingerprint,
            "is_same_run": not (self.checkpoint and earlier.plan)
            or self.checkpoint.fingerprint == fingerprint,
            "report": flags.report and given.scratch / "report.html",
            "spare_checkpoints": spare_checkpoints(),
            "interim_checkpoints": [flags.save] if flags.save else spare_checkpoints(),
            "seconds_between_saves": 60 * flags.save_every if flags.out or flags.save else 0,
        }

    def read_data(self) -> tuple[Samples, bool]:
        """Also returns whether it is all plain text."""
        flags = self.flags

        def read(path: Path) -> Corpus:
            corpus = read_corpus(
                self.encoder, path, flags.plain_text, flags.ignore_key, dict(flags.column)
            )
            say(corpus.summary())
            return corpus

        data = [read(each) for each in flags.data]
        self.settings.stops = sorted({*self.settings.stops, *self.encoder.stops})
        validation = [read(each) for each in flags.validation]
        for name, _ in flags.column:
            if not any(name.lower() in each.mapped for each in data + validation):
                raise Refused(f"--column: no record has the key {json.dumps(name)}")
        show_record(self.encoder.tokenizer, data[0].first())
        samples = Samples(
            flags, self.job["seed"], data, validation, self.given.shape, self.given.scratch
        )
        return samples, all(each.is_text for each in data)

    def choose_trained_tokens(self) -> None:
        """Adapters alone hardly teach a model to end its turn with a token that it never wrote."""
        flags, adapters, tokenizer = self.flags, self.given.adapters, self.encoder.tokenizer
        has_new_stop = not set(self.settings.stops) <= set(self.given.model.end_tokens())
        if self.checkpoint:
            adapters.tokens = self.settings.trained_tokens
        elif flags.train_tokens:
            vocabulary = tokenizer.get_vocab()
            for each in flags.train_tokens:
                if vocabulary.get(each, sys.maxsize) >= len(self.samples.occurs):
                    raise Refused(f"--train-tokens: {each!r} is no token of this model")
            adapters.tokens = sorted({vocabulary[each] for each in flags.train_tokens})
        elif flags.train_tokens == [] or (flags.lora and has_new_stop and not flags.adapter):
            adapters.tokens = sorted(
                self.encoder.markers.intersection(self.samples.occurs.nonzero()[0].tolist())
            )
            if not adapters.tokens:
                raise Refused("--train-tokens: the data has no special token; name the tokens")
        self.job["trained_tokens"] = self.settings.trained_tokens = adapters.tokens
        if adapters.tokens:
            names = ", ".join(tokenizer.convert_ids_to_tokens(adapters.tokens))
            say(f"Beside the adapters, it trains the embeddings of {names}.")

    def free_bytes(self) -> int:
        if self.flags.memory_budget:
            return int(self.flags.memory_budget) * 10**6
        if self.flags.device == "gpu":
            # The program sees the very devices that it will train on. nvidia-smi lists them all.
            return int(self.given.ask("measure gpu memory", {}))
        return free_host_bytes()

    def plan_memory(self) -> dict[str, Job]:
        """For each precision, what makes it fit."""
        budget = {"memory_budget": self.free_bytes()}
        choices = map(self.given.choice_of, self.flags.precision)
        return {each["precision"]: self.given.ask("plan memory", each | budget) for each in choices}

    def fetch_weights(self) -> bool:
        """Returns whether the run is known to start from them."""
        self.given.fetch_weights()
        self.settings.arithmetic = self.given.shape["arithmetic"]
        weights = [digest(each) for each in self.given.model.weight_files()]
        if not self.checkpoint:
            self.settings.weights = weights
            return True
        self.checkpoint.check_model(self.flags.model, self.settings.arithmetic)
        for remark in self.checkpoint.remarks(self.flags, weights):
            say(f"--load {self.flags.load}: {remark}")
        return self.settings.weights == weights

    def best_so_far(self, folder: Path | None, dtype: str, has_its_weights: bool) -> Job | None:
        """`folder` is where the best weights can wait."""
        earlier_samples = self.settings.validation
        self.settings.validation = checksum(self.samples.validation)
        if not folder or self.flags.keep == "last":
            return None
        file = folder / "best.safetensors"
        best = {"file": file, "dtype": dtype}
        if self.checkpoint and earlier_samples == self.settings.validation:
            is_given_model = (
                self.checkpoint.best.get("step") == 0 and has_its_weights and not self.flags.lora
            )
            if self.checkpoint.copy_best_weights(file) or is_given_model:
                return best | self.checkpoint.best
        return best

    def train(self, precision: str, fit: Job, keeper: Keeper, is_last: bool) -> dict[str, Any]:
        job = self.job | self.given.choice_of(precision) | fit
        job["settings"] = replace(self.settings, policy=job["policy"]).text()
        remedies = ["recomputes its activations"] * (fit["recompute"] != self.flags.recompute)
        if fit["micro_batches"] != self.job["micro_batches"]:
            remedies.append(f"takes each step in {fit['micro_batches']} micro-batches")
        if remedies:
            say(f"To fit in memory it {' and '.join(remedies)}, which gives the same training.")

        progress = Progress(job, self.samples, self.encoder.tokenizer)
        for event in self.given.program.train(job):
            if event["event"] == "saved":
                clear_bar()
                keeper.take_interim(Path(event["checkpoint"]))
            elif event["event"] == "ready" and is_last:
                # The program has them open, and a kill must not leave the user's text behind.
                for path in (*self.samples.paths.values(), self.given.program.job_file):
                    path.unlink()
            else:
                progress.take(event)
        return progress.result | fit

    def conclude(self, run: dict[str, Any], keeper: Keeper) -> None:
        keeper.take(run, self.job["report"])
        if run.pop("has_stopped"):
            advice = f" Go on with the same flags and --load {run['checkpoint']}"
            say(f"Stopped at step {run['steps']}.{advice if run['checkpoint'] else ''}")
            keeper.raise_failures()
            sys.exit(128 + signal.SIGINT)
        say(summary(run, overrides(self.flags)))
        if self.flags.profile:
            say(run["profile"]["table"] if run["profile"] else "A profile takes 2 steps.")
        if run["kept_step"] == 0 < run["steps"] and run["validation_loss"] is not None:
            kept = (
                f" The last weights are in {run['checkpoint']}, for --load."
                if run["checkpoint"]
                else ""
            )
            say(
                "No step did better than the model as it came, so --out gets that unchanged. "
                f"Try a lower --lr, more data, or --keep last.{kept}"
            )

    def recorded_settings(self) -> dict[str, Any]:
        flags = self.flags
        files = {key: [each.name for each in getattr(flags, key)] for key in ("data", "validation")}
        names = ["model", "adapter", "split", "keep", *SHAPING]
        return (
            {name: getattr(flags, name) for name in names}
            | files
            | asdict(self.plan)
            | {key: self.job[key] for key in ("seed", "context", "trained_tokens")}
            | self.given.choice_of(flags.precision[0])
        )

    def run(self) -> None:
        flags, given = self.flags, self.given
        self.plan_memory()  # which may refuse, and so spare the download
        has_its_weights = self.fetch_weights()
        fits = self.plan_memory()
        export = Export(flags, given.model, given.adapters, self.settings.stops, has_its_weights)
        is_kept = flags.out or flags.save
        say(self.samples.summary() + ("" if is_kept else " Without --out, the model is not kept."))
        if steps := self.job["steps"]:
            say(
                self.plan.summary(steps, steps * flags.samples_in_step / len(self.samples.training))
            )
        with contextlib.ExitStack() as closing:
            keeper = closing.enter_context(contextlib.closing(Keeper(flags, export)))
            work = keeper.folder.work if keeper.folder else None
            if flags.save and not work:
                work = closing.enter_context(scratch_folder(flags.save.resolve().parent))
            self.job["exports"] = keeper.prepare()
            self.job["best"] = self.best_so_far(work, export.dtype, has_its_weights)
            runs = []
            for number, each in enumerate(flags.precision, 1):
                runs.append(self.train(each, fits[each], keeper, number == len(flags.precision)))
                self.conclude(runs[-1], keeper)
            keeper.finish(runs, self.recorded_settings())
