"""The files that the example finetune writes, and those that it must leave alone."""

import http.server
import itertools
import json
import os
import resource
import shutil
import subprocess
import threading
import unittest
from pathlib import Path
from unittest import mock

from finetune_running import LORA, ROOT, TEXT, Running, amend, contents  # isort: split

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


class Paths(Running):
    def assert_nothing_changes(self, folder, words, *flags):
        before = contents(folder)
        self.assert_refused(words, *flags)
        self.assertNotIn("Validation", self.said.getvalue())
        self.assertTrue(contents(folder) == before)

    def test_no_output_replaces_an_input_or_another_output_under_any_name(self):
        folder = self.folder()
        model = shutil.copytree(self.model("llama"), folder / "model")
        taken = {each: folder / each[2:] for each in ("--data", "--validation", "--load")}
        for each in ("--data", "--validation"):
            shutil.copy(TEXT, taken[each])
        self.result("--model", model, "--save", taken["--load"])
        flags = ["--model", model, *itertools.chain(*taken.items())]
        taken["--model"] = model / "model-00001-of-00002.safetensors"
        for other, path in taken.items():
            soft, hard = folder / f"soft{other}", folder / f"hard{other}"
            soft.symlink_to(path)
            hard.hardlink_to(path)
            names = [path, soft, hard, model / ".." / path.relative_to(folder)]
            for flag, name in itertools.product(("--save", "--json", "--report"), names):
                if (flag, other) != ("--save", "--load"):
                    words = f"{flag}: {name} would overwrite {other}"
                    self.assert_nothing_changes(folder, words, *flags, flag, name)
        new, link = folder / "new", folder / "link"
        link.symlink_to(new)
        for other, *outputs in [
            ("--json", "--save", new, "--json", link),
            ("--out", "--report", new, "--out", link),
            ("--out", "--save", new, "--out", new / "within"),
            ("--out", "--json", folder / "config.json", "--out", folder),
            ("--model", "--json", model / "added_tokens.json"),
            ("--model", "--out", folder / "model/../model"),
        ]:
            self.assert_nothing_changes(folder, f"would overwrite {other}", *flags, *outputs)

    def test_only_an_earlier_output_of_the_same_flag_is_replaced(self):
        folder, model = self.folder(), self.model("llama")
        paths = {each: folder / each[2:] for each in ("--save", "--json", "--report")}
        for _ in range(2):
            self.assertIsNone(self.launch("--model", model, *itertools.chain(*paths.items())))
        (folder / "notes").write_text("mine")
        for flag, path in itertools.product(paths, folder.iterdir()):
            if path != paths[flag]:
                self.assert_nothing_changes(folder, "no earlier", "--model", model, flag, path)

    def test_a_folder_with_files_that_are_not_ours_is_refused(self):
        flags = ["--model", self.model("qwen2"), "--out"]
        ours = self.folder()
        self.result(*flags, ours)
        edited, joined = (shutil.copytree(ours, self.folder() / "copy") for _ in range(2))
        amend(edited / "generation_config.json", temperature=0.5)
        (joined / "model-00001-of-00002.safetensors").write_text("theirs")
        for name, out in [
            ("config.json", self.model("llama")),
            ("config.json", self.file("config.json", "{}").parent),
            ("pytorch_model.bin", self.file("pytorch_model.bin", "theirs").parent),
            ("generation_config.json", edited),
            ("model-00001-of-00002.safetensors", joined),
        ]:
            for path in (out, out / "missing/.."):
                self.assert_nothing_changes(out, f"{out.name} has {name}", *flags, path)

    def test_nothing_is_written_into_the_hubs_cache(self):
        cache = self.folder() / "models--some--model"
        blobs, snapshot = (
            shutil.copytree(self.model("gpt2"), cache / "blobs"),
            cache / "snapshots/1",
        )
        snapshot.mkdir(parents=True)
        for each in blobs.iterdir():
            (snapshot / each.name).symlink_to(each)
        links = shutil.copytree(snapshot, self.folder() / "links", symlinks=True)
        for model, *output in [
            (snapshot, "--out", snapshot),
            (self.model("llama"), "--out", links),
            (snapshot, "--out", snapshot / "tuned"),
            (snapshot, "--save", snapshot / "run"),
        ]:
            self.assert_nothing_changes(cache, "in the hub's cache", "--model", model, *output)


class Keeping(Running):
    def earlier_output(self):
        """Returns the flags of another run into that folder, and the folder before and after."""
        out, fresh = self.folder() / "out", self.folder()
        model = self.model("gpt2")
        (model / "added_tokens.json").write_text("{}")
        self.result("--model", model, "--out", out)
        (out / "notes").write_text("mine")
        flags = ["--model", self.model("llama"), "--out"]
        self.result(*flags, fresh)
        return [*flags, out], contents(out), contents(fresh) | {"notes": b"mine"}

    def test_a_folder_changes_all_at_once(self):
        flags, old, new = self.earlier_output()
        out, seen = flags[-1], []

        def watched(call):
            return lambda *args, **more: seen.append(contents(out)) or call(*args, **more)

        calls = {name: watched(getattr(os, name)) for name in ("rename", "replace", "unlink")}
        with mock.patch.multiple(os, **calls):
            self.assertIsNone(self.launch(*flags))
        self.assertEqual({[old, new].index(each) for each in seen}, {0, 1})
        self.assertEqual(list(out.parent.iterdir()), [out])

    def test_a_folder_that_cannot_be_swapped_changes_wholly_or_not_at_all(self):
        flags, old, new = self.earlier_output()
        out, rename = flags[-1], os.rename
        (out / "logs").mkdir()

        def failing(source, target):
            if Path(source).parent.name == "new" and Path(target).name == "tokenizer.json":
                self.assertFalse((out / "config.json").exists())
                raise OSError("the disk failed")
            rename(source, target)

        with mock.patch("os.rename", failing):
            kept = Path(self.launch(*flags).partition("The new model is kept in ")[2])
        self.assertTrue(contents(out) == old and contents(kept) | {"notes": b"mine"} == new)
        self.assertIsNone(self.launch(*flags))
        self.assertTrue(contents(out) == new and (out / "logs").is_dir())

    def test_a_closed_pipe_or_an_ascii_terminal_costs_no_model(self):
        flags, _, new = self.earlier_output()
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
        for options in ({"stdout": writer, "stderr": writer}, {"env": ascii_only}):
            done = self.in_own_process(*flags, **options)
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertTrue(contents(flags[-1]) == new)
            (flags[-1] / "model.safetensors").unlink()

    def test_a_checkpoint_that_does_not_fit_costs_no_other_output(self):
        folder, model = self.folder(), self.model("qwen2")
        flags = ["--model", model, "--save", folder / "run", "--json", folder / "runs"]
        limit = (resource.RLIMIT_FSIZE, (80_000, 80_000))
        done = self.in_own_process(
            *flags,
            "--out",
            folder / "out",
            cwd=folder,
            preexec_fn=lambda: resource.setrlimit(*limit),
        )
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr.decode(), "--save was not written: .* too large")
        self.assertEqual(sorted(os.listdir(folder)), ["out", "runs"])
        (run,) = json.loads((folder / "runs").read_text())["runs"]
        self.assertEqual(self.losses("--model", folder / "out")[0], run["validation_loss"])


class Exports(Running):
    def test_a_model_leaves_in_the_type_that_it_came_in_from_the_masters(self):
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
            model, out = self.model("qwen2"), self.folder()
            given = load_file(model / "model.safetensors")
            given = {name: (each.astype(float) / 3).astype(dtype) for name, each in given.items()}
            save_file(given, model / "model.safetensors")
            flags = ["--precision", "mixed_int8", "--lr", 1e-5, "--save", out / "run"]
            self.result("--model", model, *flags, "--out", out)
            exported, saved = load_file(out / "model.safetensors"), load_file(out / "run")
            self.assertEqual({each.dtype for each in exported.values()}, {np.dtype(dtype)})
            config = json.loads((out / "config.json").read_text())
            self.assertEqual(config["dtype"], np.dtype(dtype).name)
            name = "model.layers.0.mlp.down_proj.weight"
            np.testing.assert_array_equal(exported[name], saved[name + "@master"].astype(dtype))
            np.testing.assert_allclose(
                saved[name + "@master"], given[name].astype(float), atol=3e-5
            )

    def test_an_adapter_over_four_bits_names_the_base_that_it_was_trained_over(self):
        model, out, merged = self.model("qwen2"), self.folder(), self.folder()
        flags = ["--model", model, *LORA, "--lr", 0.01, "--steps", 12]
        run = self.result(*flags, "--out", out)
        base = json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"]
        first = run["first_validation_loss"]
        over_base, over_model = (
            self.losses("--model", each, "--precision", "lean")[0] for each in (base, model)
        )
        self.assertLess(abs(over_base - first), abs(over_model - first) / 5)

        self.result(*flags, "--merge", "--out", merged)
        adapter = load_file(out / "adapter_model.safetensors")
        name = "model.layers.1.self_attn.k_proj.{}weight"
        a, b = (adapter["base_model.model." + name.format(f"lora_{x}.")] for x in "AB")
        weights = [load_file(Path(each, "model.safetensors")) for each in (base, merged)]
        frozen, whole = (each[name.format("")].astype(float) for each in weights)
        # The base is rounded to bfloat16, as the model was.
        np.testing.assert_allclose(whole - b @ a, frozen, rtol=2**-8, atol=1e-6)

    def test_a_checkpoint_refuses_another_model_and_says_that_it_keeps_its_seed(self):
        saved, model = self.folder() / "run", self.model("qwen2")
        self.result("--model", model, "--save", saved, "--seed", 5)
        for words, settings in [
            ("rope_theta", {"rope_parameters": {"rope_type": "default", "rope_theta": 99.0}}),
            ("epsilon", {"rms_norm_eps": 0.1}),
            ("dropout", {"attention_dropout": 0.1}),
        ]:
            self.assert_refused(words, "--model", self.model("qwen2", **settings), "--load", saved)
        self.result("--model", model, "--load", saved, "--seed", 6)
        self.assertIn("keeps its own --seed 5", self.said.getvalue())

    def test_a_checkpoint_without_its_settings_resumes_as_those_of_release_0_2_do(self):
        saved, flags = self.folder() / "run", ["--model", self.model("qwen2")]
        self.result(*flags, "--save", saved)
        with safe_open(saved, "numpy") as file:
            metadata = {k: v for k, v in file.metadata().items() if "run@settings" not in k}
        tensors = {k: v for k, v in load_file(saved).items() if k != "run@settings"}
        save_file(tensors, saved, metadata)
        unbroken = self.losses(*flags, "--steps", 4)
        resumed = self.losses(*flags, "--steps", 4, "--load", saved, "--save", saved)
        self.assertEqual(resumed[1:], unbroken[3:])


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_gated = "gated" in self.path
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("X-Error-Message", "It is restricted" if is_gated else "It is not here")
        self.end_headers()

    def log_message(self, *_):
        pass


class Surroundings(Running):
    def test_a_gated_or_misspelt_model_gets_the_hubs_reason_and_advice(self):
        hub = self.enterContext(http.server.HTTPServer(("127.0.0.1", 0), Hub))
        threading.Thread(target=hub.serve_forever).start()
        self.addCleanup(hub.shutdown)
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": self.folder()}
        settings["PYTHONPATH"] = os.environ["PYTHONPATH"]
        for name, words in [
            ("some/gated", "It is restricted. Ask for access"),
            ("some/modle", "It is not here. Check the spelling"),
        ]:
            self.assertIn(words, self.in_own_process("--model", name, env=settings).stderr.decode())

    @unittest.skipUnless(shutil.which("taskset"), "needs taskset")
    def test_ranks_share_the_cores_that_they_may_use_unless_the_user_gave_a_number(self):
        mpirun = self.file("mpirun", '#!/bin/sh\necho "$OMP_NUM_THREADS $*"\n')
        mpirun.chmod(0o755)
        one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        command = [*one_core, ROOT / "examples/common/start_ranks", "1", "train"]
        settings = {"PATH": f"{mpirun.parent}:{os.environ['PATH']}"}
        for more, threads in (({}, 1), ({"OMP_NUM_THREADS": "3"}, 3)):
            said = subprocess.check_output(command, env=settings | more, text=True)
            self.assertEqual(said, f"{threads} --bind-to none -n 1 train\n")


if __name__ == "__main__":
    unittest.main()
