"""The training of the example finetune, and what it refuses."""

import gzip
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import unittest
from unittest import mock

import numpy as np
from finetune_running import (
    DROPOUT,
    FOR_CHATS,
    LEANEST,
    LORA,
    MODELS,
    TEXT,
    USUAL,
    Running,
    losses_of,
    state_in,
)
from safetensors import safe_open
from safetensors.numpy import load_file

RECORDED = json.loads((MODELS / "recorded.json").read_text())


class Training(Running):
    def test_each_family_trains_and_writes_as_in_transformers(self):
        for name, theirs in RECORDED.items():
            with self.subTest(name):
                flags = ["--model", self.model(name), "--steps", 5]
                out = self.folder() / "out"
                ours = self.result(*flags, "--out", out)
                batches, losses = theirs["text"]["batches"], theirs["text"]["losses"]
                self.assertEqual([step["samples"] for step in ours["history"]], batches)
                sample = ours["samples"][0]
                self.assertEqual(sample["prompt"] + sample["before"], theirs["first_sample"])
                self.assert_close(self.losses(*flags), losses, 1e-5)
                self.assert_close(self.losses(*flags, "--precision", "lean"), losses, 0.02)
                self.assert_close(self.losses(*flags, *LEANEST), losses, 0.02)
                exported = self.result("--model", out, "--steps", 0)
                self.assertEqual(exported["validation_loss"], ours["validation_loss"])

    def test_transformers_4_writes_the_same_model_in_other_words(self):
        new = self.model("llama")
        rope = json.loads((new / "config.json").read_text())["rope_parameters"]
        old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
        old |= {"torch_dtype": "bfloat16", "use_cache": True, "max_length": 20}
        self.assertEqual(
            self.losses("--model", self.model("llama", **old)), self.losses("--model", new)
        )

    def test_gemma_3_as_the_hub_has_it_is_the_same_model(self):
        new = self.model("gemma3")
        rope = json.loads((new / "config.json").read_text())["rope_parameters"]
        old = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 3}
        old |= {
            "rope_theta": rope["full_attention"].pop("rope_theta"),
            "cache_implementation": "hybrid",
        }
        old |= {"rope_scaling": rope["full_attention"]}
        old |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        self.assertEqual(
            self.losses("--model", self.model("gemma3", **old)), self.losses("--model", new)
        )

    def test_recomputation_and_threads_change_no_bit_under_dropout(self):
        flags = ["--model", self.model("gpt2", **DROPOUT), "--precision", "lean"]
        plain = self.losses(*flags, "--threads", 1)
        self.assertEqual(self.losses(*flags, "--recompute", "--threads", 3), plain)
        without = self.losses(*flags, "--model", self.model("gpt2"))
        self.assertEqual(without[0], plain[0])
        self.assertNotEqual(without[1], plain[1])

    def test_ctrl_c_leaves_a_checkpoint_that_resumes_exactly(self):
        folder = self.folder()
        flags = ["--model", self.model("gpt2", **DROPOUT), "--precision", "lean"]
        with subprocess.Popen(
            [sys.executable, *self.arguments([*flags, "--steps", 10**6])],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as run:
            self.assertRegex(next(line for line in run.stderr if "step" in line), r"loss .* left")
            os.killpg(run.pid, signal.SIGINT)
            said = run.communicate(timeout=60)[0].splitlines()[-1]
        self.assertRegex(said, r"Stopped at step \d+\. Go on .* --load checkpoint-1.safetensors")
        self.assertEqual(run.returncode, 130)
        flags += ["--steps", int(said.split()[3].rstrip(".")) + 3]
        self.result(*flags, "--save", folder / "unbroken")
        self.result(*flags, "--load", folder / "checkpoint-1.safetensors", "--save", folder / "on")
        self.assertTrue(state_in(folder / "on") == state_in(folder / "unbroken"))

    @unittest.skipUnless(os.environ.get("HAS_GPU"), "needs a GPU, or its model")
    def test_a_gpu_trains_as_the_cpu_does(self):
        text = self.file("short.txt", TEXT.read_text()[500:700])
        flags = ["--data", text, "--context", 8, "--batch-size", 2, "--sample", 2, "--recompute"]
        flags += ["--precision", "lean"]
        records = self.lines(
            *({"prompt": "a" * i, "completion": "b" * (1 + i % 3)} for i in range(1, 8))
        )
        gpt2, llama = self.model("gpt2", **DROPOUT), self.model("llama")
        adapted = [llama, *LORA, "--optimizer", "muon", "--train-tokens", "a", "--lr", 0.01]
        gemma = [self.model("gemma3"), "--gradient-accumulation", 2, "--lr", 0.01]
        for model in ([gpt2], [llama], adapted, gemma):
            for more in ([], ["--data", records, "--context", 12]):
                all_flags = ["--model", *model, *flags, *more]
                on_gpu = self.losses(*all_flags, "--device", "gpu")
                self.assert_close(on_gpu, self.losses(*all_flags), 0.02)

    @unittest.skipUnless(os.environ.get("HAS_GPU"), "needs a GPU, or its model")
    def test_the_budget_on_a_gpu_is_what_the_program_finds_free(self):
        flags = ["--model", self.model("llama", num_hidden_layers=10**7), "--device", "gpu"]
        flags += ["--precision", "lean"]
        with mock.patch.dict(os.environ, PATH=""):  # so that nvidia-smi cannot answer
            self.assert_refused("MiB of memory, and has", *flags)

    def test_a_run_without_a_visible_device_ends_before_the_weights_are_fetched(self):
        if os.environ.get("HAS_GPU") and not shutil.which("nvidia-smi"):
            self.skipTest("the model of a GPU has no environment")
        with (
            mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
            mock.patch(
                "lowprec_finetune.training.Training.fetch_weights", side_effect=AssertionError
            ),
        ):
            flags = ["--model", self.model("llama"), "--device", "gpu", "--precision", "lean"]
            self.assert_refused("gpu: ", *flags)

    def test_a_ruined_or_finished_run_replaces_nothing(self):
        saved = self.folder() / "run"
        flags = ["--model", self.model("qwen2"), "--save", saved]
        self.result(*flags, "--steps", 200, "--batch-size", 1, "--context", 8)
        before = saved.read_bytes()
        self.assert_refused("not finite", *flags, "--lr", 1e38, "--out", saved.parent)
        with mock.patch.object(self, "usual", USUAL):
            self.assert_refused("is at step 200; give --steps", *flags, "--load", saved)
        self.assertEqual([each.read_bytes() for each in saved.parent.iterdir()], [before])

    def test_adapters_learn_over_four_bits_and_merge_into_the_model_that_was_validated(self):
        for name in ("gpt2", "qwen2"):
            model, out = self.model(name), self.folder()
            flags = ["--model", model, *LORA, "--lr", 0.01, "--steps", 12]
            run = self.result(*flags, "--merge", "--out", out)
            self.assertLess(run["validation_loss"], run["first_validation_loss"] - 0.1)
            merged = self.result("--model", out, "--steps", 0)
            self.assertAlmostEqual(merged["validation_loss"], run["validation_loss"], delta=0.01)
            self.assertEqual(self.losses(*flags, "--recompute")[-1], run["validation_loss"])
            self.assert_refused("each need their own folder", *flags, "--out", out)

    def test_an_adapter_has_the_names_and_shapes_of_peft(self):
        model, out = self.model("llama"), self.folder() / "new"
        self.result("--model", model, *LORA, "--out", out)
        config = json.loads((model / "config.json").read_text())
        with safe_open(out / "adapter_model.safetensors", "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        self.assertEqual(len(shapes), 14 * config["num_hidden_layers"])
        keys = "base_model.model.model.layers.1.self_attn.k_proj.lora_{}.weight"
        self.assertEqual(shapes[keys.format("A")], [2, config["hidden_size"]])
        outputs = config["num_key_value_heads"] * config["head_dim"]
        self.assertEqual(shapes[keys.format("B")], [outputs, 2])
        self.assertEqual(json.loads((out / "adapter_config.json").read_text())["r"], 2)

    def test_muon_learns_and_resumes_exactly_with_or_without_adapters(self):
        folder = self.folder()
        for more in ([], LORA):
            flags = ["--model", self.model("llama"), "--optimizer", "muon", "--lr", 0.01, *more]
            run = self.result(*flags, "--steps", 6, "--save", folder / "unbroken")
            self.assertLess(run["validation_loss"], run["first_validation_loss"])
            self.result(*flags, "--save", folder / "on")
            self.result(*flags, "--steps", 6, "--load", folder / "on", "--save", folder / "on")
            self.assertTrue(state_in(folder / "on") == state_in(folder / "unbroken"))
            self.assertIn(b"weight@momentum_buffer", (folder / "on").read_bytes())

    def test_muon_orthogonalizes_each_projection_apart(self):
        saved = [self.folder() / "run" for _ in range(2)]
        flags = ["--model", self.model("llama"), "--optimizer", "muon", "--lr", 0.01]
        for steps, path in enumerate(saved):
            self.result(*flags, "--steps", steps, "--save", path)
        before, after = map(load_file, saved)
        for part, starts in (("self_attn.qkv_proj", [32, 48]), ("mlp.gate_up_proj", [24])):
            name = f"model.layers.0.{part}.weight"
            moved = before[name] * (1 - 0.01 * 0.01) - after[name]
            momenta = np.split(after[name + "@momentum_buffer"], starts)
            for ours, momentum in zip(np.split(moved, starts), momenta, strict=True):
                x = momentum / np.linalg.norm(momentum)
                for _ in range(5):  # as in torch.optim.Muon
                    gram = x @ x.T
                    x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
                theirs = 0.01 * 0.2 * max(x.shape) ** 0.5 * x
                self.assertLess(np.linalg.norm(ours - theirs), 0.1 * np.linalg.norm(theirs))

    def test_a_layer_to_keep_in_16_bits_must_exist(self):
        flags = ["--model", self.model("llama"), "--keep-as-stored", "model.layers.1.mlp.down_proj"]
        self.result(*flags)
        self.assert_refused('no linear layer "model.norm"', *flags, "--keep-as-stored=model.norm")

    def test_an_installed_pytorch_is_not_imported(self):
        packages = self.folder()
        (packages / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
        (packages / "torch-9.0.dist-info").mkdir()
        (packages / "torch-9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 9.0\n")
        environment = os.environ | {"PYTHONPATH": f"{packages}:{os.environ['PYTHONPATH']}"}
        done = self.in_own_process("--model", self.model("llama"), env=environment)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_a_profile_names_the_parts_and_changes_no_bit(self):
        flags = ["--model", self.model("llama")]
        plain = self.losses(*flags)
        for more, title in [(["--profile"], "ms on 3 threads"), (["--simulate"], "3 simulated")]:
            profile = self.result(*flags, *more, "--threads", 3)["profile"]
            self.assertIn(title, profile["table"])
            parts = {"attention", "norms", "the optimizer", "the output layer"}
            self.assertLessEqual(parts, set(profile["parts"]))
            self.assertEqual(self.losses(*flags, *more, "--threads", 3), plain)
        self.assertIsNone(self.result(*flags, "--profile", "--steps", 1)["profile"])
        self.assert_refused("time a CPU", *flags, "--profile", "--device", "gpu")

    def test_the_report_has_the_layers(self):
        page = self.folder() / "report.html"
        self.result("--model", self.model("llama"), "--report", page)
        self.assertIn("model.layers.1.mlp.down_proj.weight", page.read_text())


def as_we_store(name, theirs):
    """A tensor of ours, from those of transformers."""
    for joined, parts in (("qkv", ["q", "k", "v"]), ("gate_up", ["gate", "up"])):
        if joined in name:
            return np.concatenate([theirs[name.replace(joined, each)] for each in parts])
    return theirs[name].T if ".c_" in name else theirs[name]


class Packing(Running):
    def on_chats(self, name, **settings):
        model = self.model(name, **settings)
        return ["--model", model, "--data", self.chats(), *FOR_CHATS]

    def check_against_padded_batches(self, *more):
        for name, theirs in RECORDED.items():
            with self.subTest(name, more=more):
                flags, saved = [*self.on_chats(name), *more], self.folder() / "run"
                self.assert_close(
                    self.losses(*flags, "--steps", 5), theirs["chats"]["losses"], 1e-5
                )
                self.result(*flags, "--steps", 1, "--save", saved)
                # After one step, Adam's first moment is a tenth of the gradient.
                tensors = ((*key.partition("@"), each) for key, each in load_file(saved).items())
                ours = {key: 10 * each for key, _, what, each in tensors if what == "moment1"}
                padded = load_file(MODELS / f"{name}_gradients.safetensors")
                self.assertEqual(*(sum(t.size for t in each.values()) for each in (ours, padded)))
                for key, gradient in ours.items():
                    error = np.linalg.norm(gradient - as_we_store(key, padded))
                    self.assertLess(error, 1e-3 * np.linalg.norm(gradient), key)

    def test_packed_batches_have_the_losses_and_gradients_of_padded_ones(self):
        self.check_against_padded_batches()
        self.check_against_padded_batches("--recompute")

    @unittest.skipUnless(os.environ.get("HAS_MPI"), "needs MPI")
    def test_ranks_share_uneven_batches(self):
        self.check_against_padded_batches("--ranks", 3)
        # Two records leave the third rank with none.
        two = self.lines(
            {"prompt": "Say", "completion": " it"}, {"prompt": "Say it", "completion": " so"}
        )
        flags = [*self.on_chats("gpt2"), "--validation", two]
        self.assert_close(self.losses(*flags, "--ranks", 3), self.losses(*flags), 1e-5)

    def test_with_adapters_a_record_has_the_loss_that_it_has_alone(self):
        for name in ("gpt2", "llama"):
            saved, flags = self.folder() / "run", [*self.on_chats(name), *LORA, "--lr", 0.01]
            losses = self.losses(*flags, "--steps", 12, "--save", saved)
            self.assertLess(losses[-1], losses[0] - 0.1)
            self.assertEqual(self.losses(*flags, "--steps", 12, "--recompute"), losses)
            alone = self.losses(*flags, "--load", saved, "--batch-size", 1)
            self.assertAlmostEqual(alone[0], losses[-1], delta=0.002)

    def test_only_the_few_largest_batches_are_recomputed_and_no_bit_changes(self):
        answers = ["it " * (25 if i == 7 else 1 + i % 3) for i in range(150)]
        records = self.lines(*({"prompt": "Say", "completion": each} for each in answers))
        flags = ["--model", self.model("gpt2", **DROPOUT), "--data", records, "--context", 64]
        flags += [*LEANEST, "--steps", 70, "--batch-size", 2]
        run = self.result(*flags)
        recomputed = [step["step"] for step in run["history"] if step["recomputed"]]
        largest = max(run["history"], key=lambda step: step["tokens"])
        self.assertIn(largest["step"], recomputed)
        self.assertLess(len(recomputed), 5)
        self.assertEqual(losses_of(run), self.losses(*flags, "--recompute"))
        self.assertEqual(
            losses_of(run), self.losses(*flags, "--report", self.folder() / "all_kept")
        )
        on_text = self.result("--model", self.model("gpt2"))
        self.assertFalse(any(step["recomputed"] for step in on_text["history"]))

    def test_the_memory_check_counts_no_padding(self):
        answers = ["it " * (1000 if i == 7 else 1) for i in range(400)]
        records = self.lines(*({"prompt": "Say", "completion": each} for each in answers))
        flags = ["--model", self.model("qwen2"), "--context", 1024, "--batch-size", 300]
        self.assertLess(
            self.result(*flags, "--data", records, "--memory-budget", 200)["peak_rss_mib"], 200
        )
        self.assertNotIn("To fit", self.said.getvalue())

    def test_packed_batches_resume_exactly_under_dropout(self):
        folder, flags = self.folder(), [*self.on_chats("gpt2", **DROPOUT), *LEANEST]
        self.result(*flags, "--steps", 20, "--save", folder / "unbroken", "--threads", 1)
        flags += ["--save", folder / "on", "--recompute", "--threads", 3]
        self.result(*flags)
        self.result(*flags, "--steps", 20, "--load", folder / "on")
        self.assertTrue(state_in(folder / "on") == state_in(folder / "unbroken"))

    def test_a_checkpoint_that_release_0_2_wrote_on_padded_batches_goes_on(self):
        # Release 0.2 wrote it with these flags and --steps 2.
        flags = [*self.on_chats("qwen2"), "--precision", "mixed_int8", "--lr", 0.01, "--steps", 6]
        unbroken = self.losses(*flags)
        resumed = self.losses(*flags, "--load", MODELS / "qwen2_run_0.2.safetensors")
        self.assertIn("Going on from step 2.", self.said.getvalue())
        self.assert_close(resumed[1:], unbroken[3:], 0.02)
        with mock.patch.object(self, "usual", ()):  # It had no --schedule and no --split.
            self.assertEqual(
                self.losses(*flags, "--load", MODELS / "qwen2_run_0.2.safetensors"), resumed
            )


class Policies(Running):
    def test_a_flag_overrides_its_member_of_the_preset(self):
        flags = ["--model", self.model("llama")]
        lean = self.losses(*flags, "--precision", "lean")
        self.assertEqual(self.losses(*flags, "--precision", "pure_bf16", "--state", "block8"), lean)
        others = ["--matmul", "as_stored", "--update", "stochastic_update", "--state", "block8"]
        self.assertEqual(self.losses(*flags, "--precision", "mixed_int8", *others), lean)

    def test_a_checkpoint_goes_on_under_other_choices_and_says_so(self):
        flags = ["--model", self.model("llama"), "--lr", 0.01]
        unbroken = self.losses(*flags, "--steps", 8)
        choices = [["--precision", "fp32"], ["--precision", "mixed_int8"], LEANEST]
        for before, now in itertools.permutations(choices, 2):
            saved = self.folder() / "run"
            self.result(*flags, *before, "--steps", 4, "--save", saved)
            resumed = self.losses(*flags, *now, "--steps", 8, "--load", saved)
            self.assertRegex(self.said.getvalue(), r"goes on with .*update \w+ in place of")
            self.assert_close(resumed[1:], unbroken[5:], 0.03)

    def test_scripts_demo_learns_which_policies_to_compile(self):
        script = [sys.executable, "-B", "-m", "lowprec_finetune.policies", "--data", "a b"]
        flags = ["--precision=fp32,lean,pure_bf16", "--state", "block8", "--update", "kahan"]
        self.assertEqual(
            subprocess.check_output([*script, *flags], text=True),
            "bfloat16-as_stored-kahan-block8-none;float-as_stored-direct_update-block8-none\n",
        )


class Refusals(Running):
    def test_a_setting_that_is_not_implemented_is_refused_by_name(self):
        for name, key, value in [
            ("gpt2", "activation_function", "relu"),
            ("gpt2", "scale_attn_by_inverse_layer_idx", True),
            ("gpt2", "scale_attn_weights", False),
            ("llama", "rope_scaling", {"type": "yarn", "factor": 2.0}),
            ("llama", "quantization_config", {"bits": 4}),
            ("llama", "partial_rotary_factor", 0.5),
            ("llama", "is_causal", False),
            ("llama", "model_type", "mistral"),
            ("llama", "num_key_value_heads", 3),
            ("gemma3", "final_logit_softcapping", 30.0),
            ("gemma3", "use_bidirectional_attention", True),
            ("gemma3", "layer_types", ["full_attention"]),
            ("qwen2", "use_sliding_window", True),
            ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
        ]:
            self.assert_refused(f"config.json: {key}", "--model", self.model(name, **{key: value}))
        self.assert_refused("has no place", "--model", self.model("llama", num_hidden_layers=1))

    def test_a_run_that_cannot_fit_names_flags_that_do(self):
        flags = ["--model", self.model("llama", num_hidden_layers=50_000), "--memory-budget"]
        self.assert_refused(f"It fits with {' '.join(LEANEST)}, in", *flags, 1300)
        self.assert_refused("block8 --update stochastic_update", *flags, 1300, "--update", "kahan")
        self.assert_refused("too large even with", *flags, 100)

    def test_bad_flags_and_files_end_in_one_line(self):
        model = self.model("gpt2")
        for words, *flags in [
            ("n_positions of 64", "--context", 65),
            ("less than a --context of 32", "--data", self.file("a.txt", "Too short. " * 9)),
            ("is empty", "--data", self.file("a.txt", "\n")),
            ("line 2: this is not text", "--data", self.file("a.txt", b"one\nt\xe9 two")),
            ("cannot be read", "--data", self.file("a.gz", gzip.compress(b"x" * 999)[:20])),
            ("No such file", "--validation", model / "missing"),
            ("would overwrite --model", "--out", model),
            ("would overwrite --data", "--json", TEXT),
            ("cannot be written", "--save", model / "no/where"),
            ("needs --lora", "--base", "int8"),
            ("--state: invalid choice", "--state", "half"),
            ("needs bfloat16 weights", "--precision", "mixed_fp16", "--update", "split_master"),
            ("--lr: must be finite", "--lr", "nan"),
            ("has no tokenizer", "--model", MODELS / "gpt2"),
        ]:
            self.assert_refused(words, "--model", model, *flags)


if __name__ == "__main__":
    unittest.main()
