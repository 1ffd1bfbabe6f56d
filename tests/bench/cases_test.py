"""The suite's cases, as `scripts/bench micro` and the table run them. No time is judged.

MICRO and TURNS in the environment name the two programs.
"""

import collections
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MICRO, TURNS = os.environ["MICRO"], os.environ["TURNS"]
ONCE = "--benchmark_min_time=0"
# Their types are named after formats.
NAMED_BY_FORMAT = {"convert", "quantize", "dequantize", "round_to"}
# PyTorch has nothing like these.
WITHOUT_PEER = {"prepack", "prepare_gemm", "gemm_takes_int8"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def functions_of_ops():
    """The public functions that take an executor. A declaration starts in the first column."""
    names = set()
    for header in (ROOT / "include/lowprec/ops").rglob("*.hpp"):
        text = header.read_text("utf-8")
        public = re.sub(
            r"^namespace (\S*detail\S*) \{$.*?^\}  // namespace \1$", "", text, flags=re.M | re.S
        )
        names.update(re.findall(r"^[\w[][^\n(]* (\w+)\(\s*const Exec&", public, re.M))
    return names


def listed_cases():
    """The inputs of each function and type, from the smallest up."""
    inputs = collections.defaultdict(list)
    for name in run(MICRO, "--benchmark_list_tests", "--threads=1").stdout.split():
        if found := re.fullmatch(r"(\D\w*(?:/\D\w*)?)/(\d.*)/([^/]+)/threads:1/real_time", name):
            inputs[found[1], found[3]].append(found[2])
    return {key: sorted(each, key=size_of) for key, each in inputs.items()}


def size_of(text):
    return math.prod(map(int, re.match(r"[\dx]+", text)[0].split("x")))


class Cases(unittest.TestCase):
    def test_every_function_of_ops_has_a_case_in_every_type(self):
        functions = functions_of_ops()
        self.assertLessEqual({"gemm", "dropout", "layer_norm_backward", "quantize"}, functions)
        types = collections.defaultdict(set)
        for function, kind in listed_cases():
            types[function.split("/")[0]].add(kind)
        self.assertEqual(functions - types.keys(), set(), "these need a case in bench/ops/")
        for function in functions - NAMED_BY_FORMAT:
            self.assertLessEqual({"fp32", "fp16", "bf16"}, types[function], function)

    def test_every_case_has_a_small_and_a_large_input(self):
        for key, inputs in listed_cases().items():
            self.assertGreater(size_of(inputs[-1]), 100 * size_of(inputs[0]), key)

    def test_no_two_cases_have_one_name(self):
        for names in (run(MICRO, "--benchmark_list_tests"), run(TURNS, "--list")):
            counts = collections.Counter(names.stdout.splitlines())
            self.assertEqual(counts.most_common(1)[0][1], 1, counts.most_common(1))

    def test_every_small_case_runs_and_has_its_counters(self):
        cases = listed_cases()
        small = {f"{function}/{inputs[0]}/" for (function, _), inputs in cases.items()}
        done = run(
            MICRO, f"--benchmark_filter=^({'|'.join(small)})", "--benchmark_format=json", ONCE
        )
        self.assertEqual(done.returncode, 0, done.stdout)
        results = json.loads(done.stdout)["benchmarks"]
        self.assertGreaterEqual(len(results), len(cases))
        for result in results:
            self.assertGreater(result["operations_per_second"], 0, result["name"])
            if not result["name"].startswith(("prepare_gemm/", "gemm_takes_int8/")):
                self.assertGreater(result["bytes_per_second"], 0, result["name"])

    def test_the_counters_are_those_of_one_call_in_real_time(self):
        for name, flops_or_elements, size in [
            ("gemm/16x16x16/nn/fp32", 2 * 16**3, 3 * 16 * 16 * 4),
            ("softmax_backward/32x256/bf16", 32 * 256, 3 * 32 * 256 * 2),
            ("convert/65536/fp32-to-e4m3", 65536, 5 * 65536),
        ]:
            done = run(
                MICRO,
                f"--benchmark_filter=^{name}/",
                "--benchmark_format=json",
                "--benchmark_min_time=0.001",
            )
            (result,) = json.loads(done.stdout)["benchmarks"]
            seconds = result["real_time"] * 1e-9
            self.assertAlmostEqual(result["operations_per_second"] * seconds, flops_or_elements, 3)
            self.assertAlmostEqual(result["bytes_per_second"] * seconds, size, 3)

    def test_a_users_policy_joins_both_programs(self):
        names = run(MICRO, "--benchmark_list_tests", "--benchmark_filter=/mine/").stdout.split()
        self.assertEqual(
            [name.partition("/mine/")[0] for name in names],
            [
                "step/mnist",
                "step/transformer",
                "optimizer/adamw/1x64x64",
                "optimizer/adamw/1x8192x4096",
            ],
        )
        self.assertIn("mnist step\tlowprec mine\n", run(TURNS, "--list").stdout)


class Command(unittest.TestCase):
    def micro(self, *flags):
        """Runs the script, with talkative stand-ins for the tools that would build the program."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "bench/bench").mkdir(parents=True)
            Path(folder, "bench/bench/lowprec_micro").symlink_to(MICRO)
            for tool, says in {
                "cmake": "done",
                "ninja": "built",
                "dpkg-query": "installed",
            }.items():
                Path(folder, tool).write_text(f"#!/bin/sh\necho {says}\n")
                Path(folder, tool).chmod(0o755)
            settings = {"LOWPREC_BUILD_DIR": folder, "PATH": f"{folder}:{os.environ['PATH']}"}
            return run(ROOT / "scripts/bench", "micro", *flags, env=os.environ | settings)

    def test_stdout_has_only_the_json_though_it_builds_first(self):
        done = self.micro(
            "--benchmark_filter=^gemm/16x16x16/nn/bf16/",
            "--benchmark_format=json",
            "--threads=1",
            ONCE,
        )
        self.assertIn("Building lowprec_micro", done.stderr)
        printed = json.loads(done.stdout)
        self.assertIn("lowprec_instruction_set", printed["context"])
        names = [each["name"] for each in printed["benchmarks"]]
        self.assertEqual(names, ["gemm/16x16x16/nn/bf16/threads:1/real_time"])

    def test_the_executor_has_each_count_of_threads(self):
        one_case = "--benchmark_filter=^fill/32x256/bf16"
        done = self.micro("--threads=3,1", one_case, "--benchmark_format=json", ONCE)
        if "from 1 to 1\n" in done.stderr:
            self.skipTest("built without OpenMP")
        results = json.loads(done.stdout)["benchmarks"]
        self.assertEqual([each["concurrency"] for each in results], [3, 1])

    def test_help_has_our_flag_and_google_benchmarks(self):
        done = self.micro("--help")
        self.assertEqual(done.returncode, 0)
        self.assertRegex(done.stdout, r"(?s)--threads=.*--benchmark_repetitions")

    def test_bad_arguments_are_named(self):
        for flag, cause in [
            *(
                (f"--threads{text}", "is not like --threads=1,2")
                for text in ("", "=", "=0", "=1,", "=1x", "=99999999999")
            ),
            ("--fast", "unrecognized command-line flag: --fast"),
            ("--benchmark_filter=nothing", "Failed to match"),
        ]:
            done = self.micro(flag)
            self.assertEqual((done.returncode, done.stdout), (1, ""), flag)
            self.assertIn(cause, done.stderr)


class Table(unittest.TestCase):
    def rows(self, *flags):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.json")
            script = [sys.executable, "-B", ROOT / "bench/compare.py", TURNS]
            done = run(*script, *flags, "--threads", "1", "--rounds", "1", "--json", file)
            self.assertEqual(done.returncode, 0, done.stderr)
            return json.loads(file.read_text())["rows"]

    def test_it_runs_every_case_of_micro(self):
        rows = run(TURNS, "--list").stdout.count("\tlowprec ")
        self.assertEqual(rows, len(run(MICRO, "--benchmark_list_tests").stdout.split()))

    def test_a_function_is_held_to_a_memcpy_that_is_no_rival(self):
        (row,) = self.rows("ops/softmax 32x256", "--type", "bf16")
        self.assertGreater(row["share_of_memcpy"], 0)
        self.assertLessEqual(row["peers"].keys(), {"PyTorch fp32", "PyTorch bf16"})

    def test_operands_that_are_quantized_beforehand_give_the_product(self):
        (row,) = self.rows("--gemm", "48x64x512", "--type", "bf16-int8-quantized")
        self.assertTrue(0 < row["error"] < 0.02, row)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")
    def test_each_function_has_pytorch_for_a_peer(self):
        cases = listed_cases().items()
        small = {f"{function.replace('/', ' ')} {inputs[0]}" for (function, _), inputs in cases}
        rows = self.rows(f"^ops/({'|'.join(small)})$", "--type", "bf16")
        self.assertGreater(len(rows), 40)
        for row in rows:
            if row["work"].split()[0].removeprefix("ops/") not in WITHOUT_PEER:
                self.assertEqual(row["peers"].keys(), {"PyTorch fp32", "PyTorch bf16"}, row["work"])

    @unittest.skipUnless(
        all(map(importlib.util.find_spec, ["torch", "safetensors"])), "needs safetensors"
    )
    def test_each_checkpoint_case_has_safetensors_for_a_peer(self):
        rows = self.rows("^files/.* 1000x")
        self.assertEqual(
            {row["work"].split()[0] for row in rows}, {"files/save", "files/load", "files/export"}
        )
        for row in rows:
            self.assertEqual(row["peers"].keys(), {"safetensors"}, row["work"])


if __name__ == "__main__":
    unittest.main()
