"""How a run of finetune proceeds: its schedule, its validation, and what it keeps."""

import json
import math
import os
import subprocess
import sys
import unittest
from unittest import mock
from xml.etree import ElementTree

import numpy as np
from finetune_running import FOR_CHATS, LORA, TEXT, Running, amend, contents, losses_of, state_in
from safetensors.numpy import load_file

from lowprec_finetune.terminal import printable


class WithDefaults(Running):
    usual = ("--precision", "fp32", "--sample", 4)

    def setUp(self):
        self.flags = ["--model", self.model("llama"), "--data", self.chats(), "--context", 48]


def rates_of(run):
    return [step["lr"] for step in run["history"]]


class Schedule(WithDefaults):
    def test_the_rate_warms_up_and_then_decays(self):
        for schedule, left in [
            ([], lambda done: 1 - done),
            (["--schedule", "cosine"], lambda done: (1 + math.cos(math.pi * done)) / 2),
        ]:
            rates = rates_of(self.result(*self.flags, *schedule, "--steps", 30, "--lr", 1e-3))
            expected = [0.25, 0.5, 0.75, *(left(i / 27) for i in range(27))]
            np.testing.assert_allclose(rates, 1e-3 * np.array(expected), rtol=1e-6)
        constant = self.result(*self.flags, "--steps", 30, "--schedule", "constant")
        self.assertEqual(len(set(rates_of(constant))), 1)

    def test_a_step_has_the_rate_that_it_reports(self):
        warming = self.losses(*self.flags, "--steps", 1, "--warmup", 3, "--lr", 0.04)
        self.assertEqual(warming, self.losses(*self.flags, "--steps", 1, "--lr", 0.01))

    def test_adapters_get_a_higher_rate(self):
        whole, adapters = (max(rates_of(self.result(*self.flags, *each))) for each in ([], LORA))
        self.assertGreater(adapters, 5 * whole)

    def test_every_record_is_trained_on_and_the_time_is_foretold(self):
        path = self.lines(*({"prompt": f"{i}", "completion": "so"} for i in range(1000)))
        flags = ["--model", self.model("llama"), "--data", path]
        drawn = {each for step in self.result(*flags)["history"] for each in step["samples"]}
        self.assertEqual(drawn, set(range(900)))
        self.assertRegex(self.said.getvalue(), r"steps will take about \d+ seconds")
        self.assertEqual(self.result(*flags, "--epochs", 0.1)["steps"], 23)

    def test_a_checkpoint_goes_on_under_its_own_schedule_and_split(self):
        saved = self.folder() / "run"
        own = ["--steps", 12, "--lr", 0.01, "--schedule", "cosine", "--seed", 3, "--split", "end"]
        unbroken = self.result(*self.flags, *own)
        self.result(*self.flags, *own, "--save", saved)
        self.result(*self.flags, "--load", saved, "--steps", 20)
        self.assertIn("stretched to step 20", self.said.getvalue())

        with mock.patch("lowprec_finetune.training.make_plan", self.ending_at(1)):
            self.result(*self.flags, *own, "--save", saved.with_name("early"))
        resumed = self.result(*self.flags, "--load", saved.with_name("early"))
        self.assertNotIn("other data", self.said.getvalue())
        self.assertEqual(losses_of(resumed)[1:], losses_of(unbroken)[2:])
        self.assertEqual(rates_of(resumed), rates_of(unbroken)[1:])


class MicroBatches(WithDefaults):
    def test_accumulated_batches_train_as_one_large_batch(self):
        flags = [*self.flags, "--lr", 0.01, "--steps", 5]
        for more in ([], ["--optimizer", "muon"]):
            whole = self.losses(*flags, *more, "--batch-size", 12)
            parts = self.losses(*flags, *more, "--batch-size", 4, "--gradient-accumulation", 3)
            self.assert_close(parts, whole, 2e-3 if more else 1e-4)

    @unittest.skipUnless(os.environ.get("HAS_MPI"), "needs MPI")
    def test_ranks_accumulate_and_keep_the_best_model(self):
        flags = [*self.flags, "--lr", 0.3, "--steps", 4, "--validate-every", 1]
        flags += ["--gradient-accumulation", 2, "--warmup", 0]
        alone, shared = (self.result(*flags, "--ranks", n, "--out", self.folder()) for n in (1, 2))
        self.assertEqual(shared["kept_step"], alone["kept_step"])
        self.assert_close(losses_of(shared), losses_of(alone), 0.01)

    def test_a_run_that_would_not_fit_recomputes_and_then_takes_micro_batches(self):
        flags = ["--model", self.model("qwen2"), "--data", TEXT, "--context", 128]
        flags += ["--batch-size", 256, "--steps", 2, "--lr", 0.01]
        roomy = self.result(*flags)
        self.assertNotIn("To fit", self.said.getvalue())
        megabytes = int(roomy["expected_mib"] * 1.048576)
        tight = self.result(*flags, "--memory-budget", megabytes - 1)
        self.assertIn("it recomputes its activations, which", self.said.getvalue())
        self.assertEqual(losses_of(tight), losses_of(roomy))
        tighter = self.result(*flags, "--memory-budget", 100)
        self.assertRegex(self.said.getvalue(), r"takes each step in \d+ micro-batches")
        self.assertLess(tighter["peak_rss_mib"], 100 / 1.048576)
        self.assert_close(losses_of(tighter), losses_of(roomy), 1e-4)


class Validation(WithDefaults):
    def test_the_split_is_random_by_the_seed_unless_it_is_turned_off(self):
        path = self.lines(*({"prompt": f"{i // 4} {i}", "completion": "so"} for i in range(40)))

        def held_out(*flags):
            run = self.result("--model", self.model("llama"), "--data", path, "--steps", 0, *flags)
            return [each["prompt"] for each in run["samples"]]

        self.assertEqual(held_out("--split", "end"), ["9 36", "9 37"])
        self.assertEqual(held_out(), held_out())
        self.assertEqual(len({*held_out(), *held_out("--seed", 1), "9 36", "9 37"}), 6)

    def test_a_large_set_holds_out_less_than_a_tenth(self):
        text = self.file("long.txt", TEXT.read_text() * 20)
        self.result("--model", self.model("llama"), "--data", text, "--steps", 0)
        self.assertIn("and 8 to validate, of up to 256 tokens", self.said.getvalue())

    def overfitting(self, *more):
        """It learns the few records by heart, and its validation loss falls and then rises."""
        flags = [*self.flags, *FOR_CHATS, "--steps", 90, "--validate-every", 5]
        return [*flags, "--schedule", "constant", "--lr", 0.05, *more]

    def loss_of(self, *model):
        return self.losses(*self.flags, *FOR_CHATS, *model, "--steps", 0)[0]

    def test_the_best_weights_are_kept_unless_the_last_are_asked_for(self):
        for more, loading in (([], []), (LORA, LORA[:2] + LORA[4:])):
            best, last = self.folder(), self.folder()
            run = self.result(*self.overfitting(*more), "--out", best)
            least = min(run["validations"], key=lambda each: each["loss"])
            self.assertTrue(0 < least["step"] == run["kept_step"] < 90)
            self.assertEqual(run["validation_loss"], least["loss"])
            self.result(*self.overfitting(*more), "--out", last, "--keep", "last")
            for folder, expected in ((best, least), (last, run["validations"][-1])):
                model = ["--adapter", folder, *loading] if more else ["--model", folder]
                self.assertEqual(self.loss_of(*model), expected["loss"])

    def test_a_resumed_run_ends_with_the_best_weights_of_its_first_part(self):
        unbroken, resumed, saved = self.folder(), self.folder(), self.folder() / "run"
        run = self.result(*self.overfitting(), "--out", unbroken)
        for stop in (run["kept_step"], run["kept_step"] + 10):
            self.result(*self.overfitting(), "--out", resumed, "--save", saved, "--steps", stop)
            self.result(*self.overfitting(), "--out", resumed, "--load", saved)
            name = "model.safetensors"
            self.assertTrue(contents(resumed)[name] == contents(unbroken)[name])

    def test_a_checkpoint_keeps_the_best_weights_without_out(self):
        unbroken, resumed, saved = self.folder(), self.folder(), self.folder() / "run"
        self.result(*self.overfitting(), "--out", unbroken)
        self.result(*self.overfitting(), "--save", saved, "--steps", 80)
        self.result(*self.overfitting(), "--save", saved, "--load", saved)
        self.result(*self.flags, *FOR_CHATS, "--load", saved, "--out", resumed)
        self.assertTrue(
            contents(resumed)["model.safetensors"] == contents(unbroken)["model.safetensors"]
        )
        self.assertEqual(list(saved.parent.iterdir()), [saved])

    def test_an_adapter_that_only_got_worse_is_saved_as_it_began(self):
        start, out = self.folder(), self.folder()
        self.result(*self.flags, *LORA, "--steps", 0, "--out", start)
        self.assertEqual(
            self.result(*self.flags, *LORA, "--lr", 300, "--steps", 10, "--out", out)["kept_step"],
            0,
        )
        self.assertTrue(
            contents(out)["adapter_model.safetensors"]
            == contents(start)["adapter_model.safetensors"]
        )

    def test_a_model_that_only_got_worse_is_not_saved(self):
        out = self.folder()
        run = self.result(*self.flags, "--lr", 10, "--steps", 3, "--out", out)
        self.assertIn("No step did better", self.said.getvalue())
        self.assertGreater(run["validations"][-1]["loss"], run["first_validation_loss"])
        self.assertEqual(self.losses(*self.flags, "--model", out)[0], run["first_validation_loss"])


class Killing(WithDefaults):
    def test_a_kill_loses_little_and_leaves_no_tokens(self):
        folder, temporary = self.folder(), self.folder()
        flags = [*self.flags, "--schedule", "constant", "--out", folder / "out"]
        with subprocess.Popen(
            [sys.executable, *self.arguments([*flags, "--steps", 10**6, "--save-every", 0.002])],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as run:
            advice = next(line for line in run.stdout if "killed" in line)
            run.kill()
            run.communicate(timeout=60)  # which waits for the program too
        self.assertEqual([each.rpartition("/")[2] for each in contents(temporary)], ["config.json"])

        checkpoint = folder / advice.split()[-1]
        flags += ["--steps", int(load_file(checkpoint)["run.steps"]) + 3]
        with mock.patch("tempfile.tempdir", str(temporary)):
            resumed = self.losses(*flags, "--load", checkpoint)
        self.assertEqual(resumed[1:], self.losses(*flags)[-4:])
        self.assertEqual(list(temporary.glob("lowprec*")), [])

    def test_a_run_that_ends_well_removes_its_interim_checkpoint(self):
        folder = self.folder()
        done = self.in_own_process(*self.flags, "--out", "out", "--save-every", 1e-9, cwd=folder)
        self.assertIn(b"--load checkpoint-1.safetensors", done.stdout)
        self.assertEqual(os.listdir(folder), ["out"])


class Showing(WithDefaults):
    def test_the_plot_and_the_settings_lie_beside_the_model(self):
        out = self.folder()
        run = self.result(*self.flags, "--out", out, "--lr", 0.01, "--validate-every", 2)
        words = {
            each.strip()
            for each in ElementTree.parse(out / "finetune_loss.svg").getroot().itertext()
        }
        self.assertLessEqual({"training", "validation", "the saved model"}, words)
        record = json.loads((out / "finetune_run.json").read_text())
        self.assertEqual(record["validations"], run["validations"])
        self.assertEqual(record["settings"]["lr"], 0.01)

    def test_a_prompt_alone_gets_what_the_trained_model_wrote(self):
        for more, loading in (([], []), (LORA, LORA[:2] + LORA[4:])):
            out, prompts = self.folder(), ["--prompt", "Why", "--prompt", "The work"]
            run = self.result(
                *self.flags, *prompts, *more, "--lr", 0.02, "--epochs", 4, "--out", out
            )
            self.assertEqual(run["samples"][0]["prompt"], "<user>Why<end><assistant>")
            self.assertNotEqual(
                *([each[key] for each in run["samples"]] for key in ("before", "after"))
            )
            self.assertIsNone(self.launch("--model", out, *prompts, *loading))
            self.assertEqual(
                self.said.getvalue(), "".join(printable(s["after"]) + "\n" for s in run["samples"])
            )
        self.assert_refused("--out needs --data", "--prompt", "Why", "--out", out)
        self.assert_refused("give --data to train a model, or --prompt")


class Adapters(WithDefaults):
    def test_only_the_chosen_layers_get_adapters(self):
        out, merged, start = self.folder(), self.folder(), self.folder()
        flags = [
            *self.flags,
            *LORA,
            "--lr",
            0.01,
            "--lora-layers",
            "v_proj,up_proj",
            "--lora-blocks",
            1,
        ]
        for more in ([], ["--optimizer", "muon"]):
            self.result(*flags, *more, "--out", merged, "--merge")
            self.result(*flags, *more, "--out", start, "--merge", "--steps", 0)
            before, after = (load_file(each / "model.safetensors") for each in (start, merged))
            changed = {name for name in after if not np.array_equal(after[name], before[name])}
            layers = {"model.layers.1.self_attn.v_proj", "model.layers.1.mlp.up_proj"}
            self.assertEqual(changed, {each + ".weight" for each in layers})
        self.result(*flags, "--out", out)
        self.assertEqual(
            set(json.loads((out / "adapter_config.json").read_text())["target_modules"]), layers
        )
        self.assertEqual(len(load_file(out / "adapter_model.safetensors")), 4)
        self.assert_refused("has no c_fc; it has q_proj,", *flags, "--lora-layers", "c_fc")
        self.assert_refused("has the blocks 0-1", *flags, "--lora-blocks", "1-2")

    def test_a_checkpoint_keeps_its_layers(self):
        saved, out, flags = self.folder() / "run", self.folder(), [*self.flags, *LORA, "--lr", 0.01]
        self.result(*flags, "--save", saved)
        run = self.result(*flags, "--load", saved, "--lora-layers", "q_proj", "--out", out)
        self.assertEqual(self.losses(*flags, "--adapter", out)[0], run["validation_loss"])
        self.assert_refused("was trained with --lora", *self.flags, "--load", saved)

    def test_a_saved_adapter_brings_its_chat_template(self):
        saved, out = self.folder(), self.folder()
        self.result(*self.flags, *LORA, "--out", saved)
        template = "{% for m in messages %}# {{ m.content }}<end>{% endfor %}"
        amend(saved / "tokenizer_config.json", chat_template=template)
        run = self.result(*self.flags, *LORA, "--adapter", saved, "--prompt", "Why", "--out", out)
        self.assertEqual(run["samples"][0]["prompt"], "# Why<end>")
        self.assertIn(template, (out / "tokenizer_config.json").read_text())

    def test_only_the_chosen_tokens_are_trained_and_they_resume_exactly(self):
        for name, tables in (("llama", 2), ("qwen2", 1)):
            start, out, folder = self.folder(), self.folder(), self.folder()
            flags = [
                *self.flags,
                "--model",
                self.model(name),
                *LORA,
                "--train-tokens",
                "<end>",
                "e",
            ]
            flags += ["--schedule", "constant", "--lr", 0.01, "--merge", "--keep", "last"]
            self.result(*flags, "--out", start, "--steps", 0)
            self.result(*flags, "--out", out, "--steps", 2, "--save", folder / "on")
            self.result(
                *flags, "--out", out, "--steps", 5, "--save", folder / "on", "--load", folder / "on"
            )
            self.result(*flags, "--out", out, "--steps", 5, "--save", folder / "unbroken")
            ours = state_in(folder / "on")
            self.assertTrue(ours == state_in(folder / "unbroken"))
            self.assertEqual(sum(key.endswith("tokens_delta") for key in ours), tables)
            before, after = (load_file(each / "model.safetensors") for each in (start, out))
            for table in ("model.embed_tokens.weight", "lm_head.weight"):
                self.assertEqual(
                    (before[table] != after[table]).any(1).nonzero()[0].tolist(), [0, 69]
                )
        self.assert_refused(
            "'no such' is no token", *self.flags, *LORA, "--train-tokens", "no such"
        )

    def test_an_adapter_that_computes_something_else_is_refused(self):
        out = self.folder()
        self.result(*self.flags, *LORA, "--out", out)
        flags = [*self.flags, *LORA, "--adapter", out]
        self.assert_refused("--lora is 4, but the adapter", *flags, "--lora", 4)
        config = json.loads((out / "adapter_config.json").read_text())
        for key, value in (("use_dora", True), ("init_lora_weights", "pissa"), ("bias", "all")):
            (out / "adapter_config.json").write_text(json.dumps(config | {key: value}))
            self.assert_refused(f"has {key}", *flags)


if __name__ == "__main__":
    unittest.main()
