"""The example embed, on the model of make_tiny_bert.py. EMBED names its program."""

import gzip
import json
import re
import sys
import unittest

sys.modules["torch"] = None
import numpy as np  # noqa: E402
from embed_running import MODELS, Running, embed, relative_error  # noqa: E402
from safetensors.numpy import load_file, save_file  # noqa: E402

RUN = json.loads((MODELS / "bert_run.json").read_text())
PAIRS = [('She said "no", twice', "Refusal; again"), ("Café at 9", "Coffee, early")]
CSV = '"She said ""no"", twice",Refusal; again\nCafé at 9,"Coffee, early"\n'
TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)


class BesideTransformers(Running):
    def test_embeddings_and_gradients(self):
        theirs = load_file(MODELS / "bert_gradients.safetensors")
        embeddings = {"embeddings": theirs.pop("embeddings")}
        for precision, tolerance in [("fp32", 1e-5), ("mixed_bf16", 0.05), ("mixed_int8", 0.05)]:
            with self.subTest(precision):
                trainer = self.trainer(self.tiny_model(), "--precision", precision)
                _, outputs, gradients = self.gradients(trainer, RUN["batch"])
                self.assertEqual(gradients.keys(), theirs.keys())
                self.assertLess(relative_error(outputs, embeddings), tolerance)
                self.assertLess(relative_error(gradients, theirs), tolerance)

    def test_steps(self):
        trainer = self.trainer(self.tiny_model(), "--precision", "fp32", "--lr", 0.003)
        for theirs in RUN["losses"]:
            self.assertAlmostEqual(trainer.ask("train", **RUN["batch"])["loss"], theirs, delta=1e-3)

    def test_each_backward_has_the_dropout_masks_of_its_own_forward(self):
        """The same seed gives the same masks, so a finite difference sees the same function."""
        dropout = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
        flags = ["--precision", "fp32", "--lr", 0]
        trainer = self.trainer(self.tiny_model(**dropout), *flags)
        loss, _, gradients = self.gradients(trainer, RUN["batch"])
        self.assertGreater(abs(loss - RUN["losses"][0]), 0.01)
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))

        def loss_at(distance):
            folder = self.folder()
            trainer.ask("export", folder=str(folder))
            weights = load_file(folder / "model.safetensors")
            for name, each in gradients.items():
                weights[name] += distance / norm * each
            moved = self.tiny_model(**dropout)
            save_file(weights, moved / "model.safetensors")
            return self.trainer(moved, *flags).ask("train", **RUN["batch"])["loss"]

        self.assertAlmostEqual((loss_at(0.002) - loss_at(-0.002)) / 0.004 / norm, 1, delta=0.01)


class Command(Running):
    def file(self, name, content):
        path = self.folder() / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def test_the_default_data_trains_and_the_saved_model_is_the_validated_one(self):
        out = self.folder() / "new" / "model"
        said = self.launch("--model", self.tiny_model(), "--lr", 0.003, "--out", out)
        before, after = re.findall(r"held-out loss ([\d.]+)", said)
        self.assertLess(float(after), float(before))
        self.assertIn(f"held-out loss {after}", self.launch("--model", out, "--steps", 0))
        self.assertIn("pooler.dense.weight", load_file(out / "model.safetensors"))
        self.assertIn("name a new or an empty folder", self.launch("--model", out, "--out", out))

    def test_files_as_users_save_them(self):
        named = [{"id": i, "Positive": b, "anchor": a} for i, (a, b) in enumerate(PAIRS)]
        files = {
            "plain.tsv": TSV,
            "repeated.txt": TSV + "\n\n" + TSV,
            "windows.tsv": ("Query\tAnswer\n" + TSV).replace("\n", "\r\n").encode("utf-16"),
            "plain.csv": CSV,
            "titled.csv.gz": gzip.compress(f"Our pairs\n\nsentence1,sentence2\n{CSV}".encode()),
            "titled.tsv": f"Our pairs\nMarch\nanchor\tpositive\n{TSV}",
            "semicolons.csv": 'anchor;positive\n"She said ""no"", twice";"Refusal; again"\n'
            "Café at 9;Coffee, early\n",
            "joined.csv": f"Anchor,Positive\n{CSV}anchor,positive\n{CSV}",
            "padded.csv": "anchor, positive\n" + CSV.replace(',"C', ', "C'),
            "table.md": "|query|answer|\n|---|---|\n" + "".join(f"|{a}|{b}|\n" for a, b in PAIRS),
            "reordered.jsonl": json.dumps({"x": PAIRS[0][0], "y": PAIRS[0][1]})
            + json.dumps({"y": PAIRS[1][1], "x": PAIRS[1][0]}),
            "lists.jsonl": "\n".join(map(json.dumps, PAIRS)),
            "lists.json": json.dumps(PAIRS, indent=1),
            "objects.jsonl": "\n".join(map(json.dumps, named)),
        }
        for name, content in files.items():
            with self.subTest(name):
                self.assertEqual(embed.read_pairs(self.file(name, content), []), PAIRS)
        wide = self.file("wide.csv", "en,note,de\ncat,,Katze\n")
        self.assertEqual(embed.read_pairs(wide, ["DE", "en"]), [("Katze", "cat")])

    def test_stray_quotation_marks_do_not_join_lines(self):
        stray = self.file("stray.tsv", '"Well\ta\nb\tc\nIt is 5"\td\n')
        self.assertEqual(
            embed.read_pairs(stray, []), [('"Well', "a"), ("b", "c"), ('It is 5"', "d")]
        )
        quoted = self.file("quoted.tsv", '"Two\nlines"\ta\n')
        self.assertEqual(embed.read_pairs(quoted, []), [("Two\nlines", "a")])

    def test_a_guess_about_the_header_is_told(self):
        cases = {
            "the first row is read as a pair": "english,german\ncat,Katze\n",
            "line 2 is read as the header": "cat,Katze\nsource,target\ndog,Hund\n",
        }
        for words, content in cases.items():
            self.assertIn(words, self.launch("--data", self.file("data.csv", content)))

    def test_bad_input_is_refused(self):
        cases = {
            "every pair is learnt as a match": "sentence1,sentence2,label\na,b,0\n",
            "line 2: it must have two sentences": "a\tb\nc\td\te\n",
            "line 1: one of its two sentences is empty": '{"a": "x", "b": null}',
            "it takes at least 4": TSV,
            "Python's notation": "\n".join(map(repr, PAIRS)),
            'it has "text", "label"': "text,label\nGreat,good\n",
            'it has "anchor", "negative"': '{"anchor": "a", "negative": "b"}',
            "a column of numbers": "1\tGreat\n2\tAwful\n",
            'the column "answer" twice': "question,answer,answer\na,b,c\n",
        }
        for words, content in cases.items():
            self.assertIn(words, self.launch("--data", self.file("data.txt", content)))
        self.assertIn("two different names", self.launch("--columns", "anchor", "Anchor"))
        self.assertNotIn(
            "--plain-text", self.launch("--data", self.file("a.json", '[["a", "b"],]'))
        )
        self.assertIn("only BERT", self.launch("--model", self.tiny_model(model_type="mpnet")))
        fewer = self.tiny_model(num_hidden_layers=1)
        self.assertIn("config.json has no place", self.launch("--model", fewer))
        other = self.tiny_model()
        (other / "1_Pooling").mkdir()
        (other / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
        self.assertIn("not the plain mean", self.launch("--model", other))


if __name__ == "__main__":
    unittest.main(buffer=True)
