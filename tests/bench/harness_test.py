"""What scripts/bench does without timing anything."""

import dataclasses
import importlib.util
import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

BENCH = Path(__file__).parents[2] / "bench"
sys.path.insert(0, str(BENCH))

import cases  # noqa: E402
import compare_gpu  # noqa: E402
import gaps  # noqa: E402
from chart import chart  # noqa: E402
from report import Row, Sample, rows_of  # noqa: E402


def run(*flags):
    command = [sys.executable, "-B", BENCH / "compare.py", "no-program", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Harness(unittest.TestCase):
    def test_each_contender_meets_its_own_rivals(self):
        times = {
            "lowprec bf16": 2,
            "lowprec fp16": 4,
            "X fp32": 6,
            "X bf16": 3,
            "X bf16-prepacked": 1,
        }
        bf16, fp16 = rows_of("w", "1", [{name: Sample(ms, 8) for name, ms in times.items()}], 2)
        self.assertEqual((bf16.speed_up(), bf16.speed_up("fp32"), bf16.share_of_peak), (1.5, 3, 2))
        self.assertEqual(fp16.speed_up(), 1.5)

    def test_a_drift_cancels_and_noise_shows_as_spread(self):
        def row_for(*pairs):
            rounds = [{"lowprec bf16": Sample(ours), "X": Sample(peer)} for ours, peer in pairs]
            return rows_of("w", "1", rounds)[0]

        drifting = row_for((1, 2), (5, 10), (3, 6))
        self.assertEqual((drifting.speed_up(), drifting.spread), (2, 0))
        noisy = row_for((1, 1), (2, 4), (9, 27))
        self.assertEqual((noisy.speed_up(), noisy.spread), (2, 0.25))

    def test_each_contender_is_held_to_its_own_memcpy(self):
        times = {
            "lowprec bf16": 2,
            "memcpy for lowprec bf16": 1,
            "lowprec fp32": 3,
            "memcpy for lowprec fp32": 6,
            "X fp32": 12,
        }
        rows = rows_of("ops/w", "1", [{name: Sample(ms) for name, ms in times.items()}])
        self.assertEqual(
            [(row.share_of_memcpy, row.speed_up()) for row in rows], [(0.5, 6), (2, 4)]
        )

    @unittest.skipUnless(importlib.util.find_spec("matplotlib"), "needs Matplotlib")
    def test_names_stay_text_in_the_chart(self):
        drawing = ElementTree.fromstring(
            chart([Row("<b>&$^$", "mine", "1", 1, {"peer": 300})], "t")
        )
        self.assertIn("<b>&$^$, mine", list(drawing.itertext()))

    def test_two_runs_are_compared(self):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, "before"), Path(folder, "after")]
            for file, ours, peer in zip(files, (4, 1), (4, 2), strict=True):
                row = Row("w", "bf16", "1", ours, {"X": peer})
                file.write_text(json.dumps({"rows": [dataclasses.asdict(row)]}))
            self.assertIn("| w, bf16 | 1 | 4 | 1 | 4.00 | 2.00 |", run("--compare", *files).stdout)

    def test_bad_arguments_are_named(self):
        for flags, cause in [
            (["--gemm", "4x4"], "is not like"),
            (["--gemm", "0x4x4"], "from 1 to"),
            (["--gemm", "99999x99999x1"], "from 1 to"),
            (["--conv", "1x4x4x3,4,3,1,0,2"], "do not fit"),
            (["("], "regular expression"),
            (["--compare", __file__, __file__], "as --json writes"),
        ]:
            self.assertIn(cause, run(*flags).stderr)

    def test_the_sweep_has_every_layer_of_resnet50(self):
        self.assertEqual(len({cases.conv(text)[0] for text in cases.resnet50()}), 23)

    def test_a_seed_fixes_random_shapes_of_every_kind(self):
        names = cases.random_products(200, 1)
        self.assertEqual(names, cases.random_products(200, 1))
        self.assertLess(len(set(names) & set(cases.random_products(200, 2))), 10)
        for kind in (
            "gemm .* tn",
            "s2 .* g1 data",
            r"x(\d+) k\1 .* g\1 ",
            r"x64 k64 .* g(2|4|8|16) ",
        ):
            self.assertRegex("\n".join(names), kind)

    def test_a_survey_names_the_worst_gap_and_a_wrong_choice(self):
        rows = [
            Row("a", "fp32", "1", 4, {"X": 4}),
            Row("a", "bf16", "1", 2, {"X": 4}),
            Row("a", "bf16-int8", "1", 3, {"X": 4}),
            Row("b", "bf16", "1", 2, {"X": 1}),
            Row("too short", "bf16", "1", 1e-5, {"X": 1e-6}),
        ]
        self.assertEqual(next(gaps.gaps(rows)), ["bf16", "1", "2", "1", "1.25", "0.50", "b"])
        self.assertEqual(gaps.wrong_choices(rows), [(1.5, rows[2], "bf16")])


class GpuTable(unittest.TestCase):
    def test_a_ratio_is_against_the_peer_that_the_goal_names(self):
        work = "attention 8x1024, 9 heads of 64 over 3, forward and backward"
        peers = {"PyTorch cuDNN": 1, "PyTorch flash": 2}
        met, missed = (compare_gpu.cells_of(Row(work, "x", "", ms, peers), {}) for ms in (2, 4))
        self.assertEqual(met[3:7], ["0.8", "1.00", "", "PyTorch flash 2; PyTorch cuDNN 1"])
        self.assertEqual(missed[4], "**0.50**")

    def test_without_its_peer_a_row_has_no_ratio_but_its_launches_count(self):
        row = Row("llama step 8x1024", "eager", "", 20)
        cells = compare_gpu.cells_of(row, {"launches": 901, "MiB": 5})
        self.assertEqual(cells[3:], ["2", "", "", "", "**901 launches (goal 900)**; 5 MiB"])

    def test_a_work_that_fails_is_named_and_the_others_are_timed(self):
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "program")
            program.write_text(
                "#!/bin/sh\n"
                '[ "$3" != --list ] || exec printf "bad\\ngood\\n"\n'
                'while read -r seconds work && [ "$work" = good ]; do\n'
                """echo '{"ms": {"lowprec x": 2, "peer": 6}, "facts": {}}'; done\n"""
            )
            program.chmod(0o755)
            command = [sys.executable, "-B", BENCH / "compare_gpu.py", program]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertIn("| good | x | 2 |  | 3.00 | 0% | peer 6 |", done.stdout)
        self.assertEqual((done.returncode, done.stderr), (1, "These works failed: bad\n"))


if __name__ == "__main__":
    unittest.main()
