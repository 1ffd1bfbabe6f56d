"""Runs the example `solve` as a user would."""

import gzip
import random
import re
import unittest
from xml.etree import ElementTree

from running import ExampleTest

BANNER = "%%MatrixMarket matrix "
# It needs pivoting. With the right side 14, 31, 26 its solution is 1, 2, 4.
ENTRIES = ["1 2 1", "1 3 3", "2 1 1", "2 2 5", "2 3 5", "3 1 3", "3 2 5", "3 3 3.25"]
SYSTEM = "\n".join([BANNER + "coordinate real general", "3 3 8", *ENTRIES, ""])
RIGHT_SIDE = BANNER + "array real general\n3 1\n14\n31\n26\n"


class Solve(ExampleTest):
    def solve(self, matrix, right_side=RIGHT_SIDE):
        """Returns the finished process, and the solution if there is one."""
        content = matrix if isinstance(matrix, bytes) else matrix.encode()
        folder = self.folder_of({"a.mtx": content, "b.mtx": right_side.encode()})
        files = {"--data": "a.mtx", "--right-side": "b.mtx", "--out": "x.mtx", "--plot": "p.svg"}
        done = self.launch(*(f"{flag}={folder / name}" for flag, name in files.items()))
        out = folder / "x.mtx"
        lines = out.read_text().splitlines()[3:] if out.exists() else []
        return done, [float(line) for line in lines]

    def test_each_format_converges_until_its_condition_number(self):
        plot = self.folder_of({}) / "plot.svg"
        said = self.launch("--size", "1100", "--plot", plot).stdout
        rows = re.findall(r"^ +1e\d +(\w+) +(\w+) +(\w+)$", said, re.M)
        in_float, in_half, in_bfloat16 = (
            column.index("never") for column in zip(*rows, strict=True)
        )
        self.assertTrue(in_float > in_half >= in_bfloat16 >= 2, said)
        errors = re.findall(r"^(LAPACK dgesv|float|half|bfloat16) .* (\S+e-\d+)$", said, re.M)
        self.assertEqual(len(errors), 4, said)
        self.assertLess(max(float(error) for _, error in errors), 2**-52)
        paths = ElementTree.parse(plot).findall("{*}svg/{*}path")
        self.assertEqual(sum(path.get("class").startswith("line") for path in paths), 12)

    def test_every_way_to_save_a_matrix_gives_its_solution(self):
        lower = [entry for entry in ENTRIES if entry[0] >= entry[2]]
        for matrix in [
            SYSTEM,
            gzip.compress(SYSTEM.encode()),
            "\ufeffA title\r\n"
            + SYSTEM.upper().replace("\n", "\r\n\r\n% é\r\n").replace(" ", "\t"),
            SYSTEM.replace("\n", "\r").strip(),
            "\n".join([BANNER + "coordinate real symmetric", "3 3 5", *lower]),
            "\n".join([BANNER + "array real symmetric", "3 3", *["0", "1", "3", "5", "5", "3.25"]]),
        ]:
            done, x = self.solve(matrix)
            self.assertEqual([round(each, 13) for each in x], [1, 2, 4], (matrix, done.stderr))

    def test_the_banner_says_what_the_other_triangle_is(self):
        right_side = BANNER + "array real general\n2 1\n6\n2\n"
        for kind, entry, expected in [
            ("real skew-symmetric", "2 1 2", [1, -3]),
            ("pattern symmetric", "2 1", [2, 6]),
        ]:
            done, x = self.solve(f"{BANNER}coordinate {kind}\n2 2 1\n{entry}\n", right_side)
            self.assertEqual([round(each, 13) for each in x], expected, done.stderr)

    def test_a_general_matrix_whose_rows_and_columns_have_any_scale(self):
        draw, size = random.Random(0), 70
        rows, columns = ([2.0 ** draw.randint(-200, 200) for _ in range(size)] for _ in range(2))
        a = [[draw.randint(-9, 9) * row * column for column in columns] for row in rows]
        b = [sum(each / column for each, column in zip(row, columns, strict=True)) for row in a]
        by_columns = "\n".join(repr(each) for column in zip(*a, strict=True) for each in column)
        done, x = self.solve(
            f"{BANNER}array real general\n{size} {size}\n{by_columns}",
            f"{BANNER}array real general\n{size} 1\n" + "\n".join(map(repr, b)),
        )
        self.assertEqual(len(x), size, done.stderr)
        for each, column in zip(x, columns, strict=True):
            self.assertAlmostEqual(each * column, 1, 10)

    def test_a_failure_is_one_line_and_writes_no_solution(self):
        dense = BANNER + "array real general\n"
        for matrix, cause in [
            ("1,2\n3,4\n", "no line that starts with %%MatrixMarket"),
            (SYSTEM.replace("3.25", "3,25"), "not finite numbers: 3 3 3,25"),
            (SYSTEM.replace("3.25", "1e999"), "1e308 or more"),
            (SYSTEM.replace("general", "symmetric"), "twice; a symmetric file lists only one"),
            (BANNER + "coordinate real general\n1 1 1\n1 1\n", "not 3 number"),
            (SYSTEM.replace("3 3 8", "3 3 9"), "no valid Matrix Market file"),
            (SYSTEM.replace("3 3 8", "3 3 7"), "more entries than"),
            (SYSTEM.replace("3 3 8", "3 4 8"), "3 x 4, but must be square"),
            (SYSTEM.replace("3 3 8", "2 2 8"), "no valid Matrix Market file"),
            (dense + "90000 90000\n1\n", "from 1 to 30000 rows"),
            (dense + "1 1\n1\n", "must be a vector of 1"),
            (BANNER + "coordinate complex general\n1 1 1\n1 1 2 3\n", "complex"),
            (BANNER + "coordinate real general\n3 3 1\n1 1 2\n", "row 2 holds only zeros"),
            (dense + "3 3\n" + "1\n" * 9, "singular or nearly so"),
            (dense + "3 3\n" + "\n".join("123456789"), "singular or nearly so"),
        ]:
            done, x = self.solve(matrix)
            self.assertEqual((done.returncode, x), (1, []), matrix)
            self.assertRegex(done.stderr, rf"\Asolve: .*{cause}.*\n\Z")


if __name__ == "__main__":
    unittest.main()
