"""How the example finetune reads its data, and which tokens it learns."""

import gzip
import io
import json
import os
import tarfile
import tracemalloc
import unittest
from datetime import datetime
from unittest import mock

from finetune_running import LORA, TEXT, Running, amend, chat, contents  # isort: split

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers

from lowprec_finetune import data, tokens
from lowprec_finetune.pretrained import Pretrained
from lowprec_finetune.terminal import Refused

QUESTION = {"prompt": "Why?", "completion": "So"}


def read(tokenizer, path, **options):
    return data.read_corpus(tokens.Encoder(tokenizer, datetime.now()), path, **options)


def samples_of(corpus):
    return [corpus.store.read(start, end) for _, start, end in corpus.spans]


def windows_of(corpus, context):
    return [each for _, each in corpus.sequences(context)]


class Reading(Running):
    def tokenizer(self, model=None):
        return Pretrained(str(model or self.model("llama"))).load_tokenizer()

    def parquet(self, records):
        path = self.folder() / "data.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path

    def learnt(self, tokenizer, path, **options):
        """The text of each sample, with what counts in the loss after a bar."""
        return [
            "|".join(tokenizer.decode(each.tokens[each.counts == n]) for n in (0, 1))
            for each in samples_of(read(tokenizer, path, **options))
        ]


class Data(Reading):
    def test_only_the_answers_count(self):
        tokenizer = self.tokenizer()
        unweighted = {"role": "assistant", "content": "bad", "weight": 0}
        for record, answers in [
            ({"text": "All of it"}, "All of it<end>"),
            ({"prompt": "Why?", "completion": " Because"}, " Because<end>"),
            ({"messages": chat("A", "yes", "B", "no")}, "yes<end>no<end>"),
            ({"messages": [*chat("A"), unweighted, *chat("B", "no")]}, "no<end>"),
            ({"prompt": chat("A", "yes", "B"), "completion": chat("B", "no")[1:]}, "no<end>"),
        ]:
            (sample,) = samples_of(read(tokenizer, self.lines(record)))
            self.assertEqual(tokenizer.decode(sample.tokens[sample.counts == 1]), answers)

    def test_padding_and_splitting_lose_no_label(self):
        records = [{"prompt": "Q" * i, "completion": " the work" * i} for i in range(1, 8)]
        path = self.lines(*records)
        flags = ["--model", self.model("llama"), "--data", path, "--validation", path, "--steps", 0]
        self.assert_close(self.losses(*flags, "--batch-size", 1), self.losses(*flags), 1e-5)
        corpus = read(self.tokenizer(), path)
        labels = [sum(each.counts[1:].sum() for each in windows_of(corpus, n)) for n in (8, 1000)]
        self.assertEqual(labels[0], labels[1])

    def test_a_file_reads_the_same_however_it_was_saved(self):
        def tokens_of(name, content):
            corpus = read(tokenizer, self.file(name, content))
            return [each.tokens.tolist() for each in samples_of(corpus)]

        tokenizer = self.tokenizer()
        lines = '{"text": "é\u2028x"}\n{"text": "two"}\n'
        for name, text in (("a.txt", "One é\n\ntwo\n"), ("a.jsonl", lines)):
            clean = tokens_of(name, text)
            for other, content in [
                (name + ".gz", gzip.compress(text.encode())),
                ("no ending", gzip.compress(text.encode())),
                (name, text.replace("\n", "\r\n").encode("utf-8-sig")),
                (name, text.encode("utf-16")),
            ]:
                self.assertEqual(tokens_of(other, content), clean)
        self.assertEqual(tokens_of("a.json", "\n" + lines.replace("}\n", "}\n \n")), clean)

    def test_a_bad_line_is_named_by_its_number(self):
        model = self.model("qwen2")
        for bad, cause in [
            ('{"text": ', "not valid JSON"),
            ('{"words": "x"}', 'one of "text", "messages"'),
            ('{"text": 3}', "must hold strings"),
            ('{"messages": [{"role": "user"}]}', '"messages" must be a list'),
            (json.dumps({"messages": chat("alone")}), "no answer"),
            ('{"text": "\\ud800"}', "surrogates"),
            ('{"messages": [{"role": "bot", "content": "x"}]}', 'the role "bot"'),
            ('{"prompt": "x", "text": "y"}', '"prompt" is not supported'),
            ('{"prompt": "x", "completion": ""}', "no answer"),
            ("[" * 100_000, "nested too deeply"),
        ]:
            path = self.file("data.jsonl", '{"text": "fine"}\n\n' + bad)
            self.assertRegex(self.launch("--model", model, "--data", path), f"line 3: .*{cause}")

    def test_each_format_gives_the_same_records(self):
        tokenizer = self.tokenizer()
        records = [{"prompt": 'Say "a, b"', "completion": "a,\nb"}, QUESTION]
        table = 'prompt,completion\n"Say ""a, b""","a,\nb"\nWhy?,So\n'
        tabs = 'id\tPrompt\tCompletion\n1\tSay "a, b"\t"a,\nb"\n\t\t\n2\tWhy?\tSo'
        for name, content in [
            ("a.csv", table),
            ("a.txt", table),
            ("a.csv.gz", gzip.compress(table.encode("utf-8-sig"))),
            ("a.csv", tabs.replace("\t", ";")),
            ("a.tsv", tabs),
            ("a.csv", "My data,\n\n" + table),
            ("a.txt", "Note\n" * 9 + table),
            ("a.csv", "Text\n" + table),
            (
                "a.json",
                json.dumps([each | {"id": 2**64, "score": 0.5} for each in records], indent=1),
            ),
            ("a.json", json.dumps([each | {"id": "x" * 200_000} for each in records])),
            ("a.parquet", self.parquet(records).read_bytes()),
            (
                "no ending",
                self.parquet(
                    [
                        each | {"date": np.datetime64(10**18 + 1, "ns"), "hash": b"\xff"}
                        for each in records
                    ]
                ).read_bytes(),
            ),
            ("a.csv", table.replace("Why?", "\ufeffprompt,completion\nWhy?")),
            ("a.txt", tabs.replace("\t", "^")),
            ("a.jsonl", "".join(f"\ufeff{json.dumps(each)}\n" for each in records)),
            ("a.json", json.dumps(records)),
            ("a.txt", json.dumps(records, indent=2)),
            ("a.json", "".join(json.dumps(each | {"text": None}, indent=2) for each in records)),
        ]:
            with self.subTest(name, content=content):
                self.assertEqual(
                    self.learnt(tokenizer, self.file(name, content)),
                    ['Say "a, b"|a,\nb<end>', "Why?|So<end>"],
                )

    def test_each_form_of_a_chat_gives_the_same_turns(self):
        parts = [{"type": "text", "text": each} for each in ("Add\n\n", "1 2")]
        sharegpt = [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]
        path = self.lines(
            {"messages": chat("Add\n\n1 2", "3"), "prompt": "Add\n\n1 2"},
            {"messages": chat(parts, "3")},
            {"conversations": sharegpt},
            {"instruction": "Add", "input": "1 2", "output": "3"},
            {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
        )
        expected = "<user>Add\n\n1 2<end><assistant>|3<end>"
        self.assertEqual(self.learnt(self.tokenizer(), path), [expected] * 5)

    def test_a_key_is_never_dropped_unless_it_is_a_note(self):
        tokenizer = self.tokenizer()
        asked, answer = chat("A", "B")
        for key, record in [
            ("output", {"text": "Why?", "output": "So"}),
            ("input", QUESTION | {"input": "x"}),
            ("system_prompt", QUESTION | {"system_prompt": "Shout"}),
            ("systemPrompt", {"messages": [asked, answer], "systemPrompt": "Shout"}),
            ("antwort", {"text": "Warum?", "antwort": "Darum eben"}),
            ("antwort", {"text": "Warum?", "antwort": "Darum"}),
            ("result", {"text": "6 times 7?", "result": 42}),
            ("systemprompt", QUESTION | {"systemprompt": "Shout"}),
            ("meta", QUESTION | {"meta": {"system_prompt": "Be kind"}}),
            ("meta", QUESTION | {"meta": {"label": False}}),
            ("is_good", QUESTION | {"is_good": False}),
            ("correct", QUESTION | {"correct": "no"}),
            ("flagged", QUESTION | {"flagged": True}),
            ("status", QUESTION | {"status": "rejected"}),
            ("rating", {"messages": [asked, answer | {"rating": -1}]}),
            ("train", {"messages": chat("A", [{"text": "B", "train": False}])}),
            ("label", {"text": "A poor film", "label": False}),
            ("label", QUESTION | {"label": 0}),
            ("weight", {"messages": [asked, answer | {"weight": 0.5}]}),
            ("train", {"messages": [asked | {"train": True}, answer]}),
            ("tool_calls", {"messages": [asked, answer | {"tool_calls": [{"name": "f"}]}]}),
        ]:
            path = self.lines(record)
            with self.assertRaisesRegex(Refused, f'line 1: "{key}"'):
                read(tokenizer, path)
            self.assertEqual(len(self.learnt(tokenizer, path, keys_to_ignore=[key])), 1)
        notes = {"id": 7, "prompt_id": "a b", "source": "my own notes", "meta": {"by": "a b"}}
        notes |= {"is_good": True, "flagged": False, "score": 0.9, "row": 0}
        self.assertEqual(self.learnt(tokenizer, self.lines(QUESTION | notes)), ["Why?|So<end>"])

    def test_an_answer_that_is_marked_as_bad_is_left_out(self):
        tokenizer = self.tokenizer()
        asked, bad = chat("A", "bad")
        for mark in ({"label": False}, {"train": False}, {"weight": "0"}, {"weight": 0.0}):
            marked = [{"messages": [asked, bad | mark]}, {"messages": [asked, bad]} | mark]
            path = self.lines(QUESTION | mark, *marked, QUESTION | {"label": True})
            self.assertEqual(self.learnt(tokenizer, path), ["Why?|So<end>"])
        path = self.file("a.csv", "prompt,completion,label\nA,bad,FALSE\nWhy?,So,TRUE\n")
        self.assertEqual(self.learnt(tokenizer, path), ["Why?|So<end>"])

    def test_a_file_that_is_no_text_is_not_learnt_as_one(self):
        tokenizer, archive = self.tokenizer(), io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as packing:
            packing.add(self.lines(QUESTION), "data.jsonl")
        for name, content, words in [
            ("data.jsonl.tar.gz", archive.getvalue(), "is a tar archive"),
            ("a.txt", "Ωμέγα and more".encode("utf-16-le"), "UTF-16 without a byte order mark"),
            ("a.csv", "Why?,So\nHow?,Thus\n", "line 1: it must be the header"),
            ("a.txt", "Why?\tSo\nHow?\tThus\n", "line 1: it must be the header"),
            ("a.csv", "How?,Thus\nprompt,completion\nWhy?,So\n", "line 1: it must be the header"),
            ("a.csv", "prompt,completion\nWhy, then?,So\n", "line 2: it has 3 columns"),
            ("a.csv", 'prompt,completion\nWhy?,"So\nHow?,Thus\n', "line 2: unexpected end"),
            ("a.txt", "question,answer\nWhy?,So\n", 'line 2: .* but has "question", "answer"'),
            ("a.txt", "# Mine\n" + 2 * (json.dumps(QUESTION) + "\n"), "line 1: .* not valid JSON"),
            ("a.txt", str([QUESTION]), "Python's notation"),
            ("a.txt", "Mine\n" + json.dumps([QUESTION], indent=2), "line 1: .* not valid JSON"),
            ("a.txt", json.dumps([["Why?", "So"]]), "record 1: it must be an object"),
            ("a.txt", json.dumps(json.dumps(QUESTION)), "line 1: it must be an object"),
            ("a.txt", '[{prompt: "Why?", completion: "So"}]', "other quotes"),
            ("a.txt", "- prompt: Why?\n  completion: So\n", "is YAML"),
            ("a.txt", '<?xml version="1.0"?><a><prompt>Why?</prompt></a>', "is XML"),
            ("a.txt", "Q,A\nWhy?,So\nHow?,Thus\n", "line 1: it must be the header"),
            ("a.csv", "prompt,completion,\nWhy?,So, then\n", "line 2: .* without a name"),
            ("a.csv", f'prompt,completion\nWhy?,"{chat("So")}"\n', "line 2: .* list of messages"),
            ("a.parquet", self.parquet([QUESTION]).read_bytes()[:-9], "cannot be read as Parquet"),
            ("a.json", json.dumps([QUESTION], indent=2)[:-2], "not valid JSON"),
            ("a.json", json.dumps([QUESTION], indent=2) * 2, "not valid JSON"),
            ("a.json", '[\n{"text": "a", "text": "b"}]', 'line 2: .* the key "text" twice'),
            ("a.json", '[\n{"text": "a\\ud83d and more"}]', "line 2: .* surrogates"),
            ("a.json", json.dumps([QUESTION, 3]), "record 2: it must be an object"),
            ("a.json", '{"text": "a", "text": "b"}', 'the key "text" twice'),
        ]:
            with self.subTest(words), self.assertRaisesRegex(Refused, words):
                read(tokenizer, self.file(name, content))
        path = self.file("a.csv", "a,b\n")
        self.assertEqual(self.learnt(tokenizer, path, is_plain_text=True), ["|a,b\n"])

    def test_a_table_of_markdown_gives_only_its_cells(self):
        table = "| Prompt | Completion | Answer |\n|:---|---|---|\n| Why?   | So         | No |\n"
        learnt = self.learnt(self.tokenizer(), self.file("a.md", table), keys_to_ignore=["Answer"])
        self.assertEqual(learnt, ["Why?|So<end>"])

    def test_a_text_is_not_mistaken_for_records(self):
        tokenizer = self.tokenizer()
        for text in [
            "Question, answer, repeat.\nThat is all.\n",
            "One, two\nThree, four\nFive, six\n",
            "a = 1;\nb = 2;\nc = 3;\n",
            "A line\twith a tab",
            '{"x"} is a set.\nIt has one member.\n',
            "Manual\n| input | output |\n| a | b |\n" + "More prose.\n" * 5,
            f"A record is\n{json.dumps(QUESTION)}\nand that is all.\n",
            "x" * 256 + "mustar ",
        ]:
            self.assertEqual(self.learnt(tokenizer, self.file("a.txt", text)), ["|" + text])

    def test_columns_of_other_names_are_mapped(self):
        tokenizer, columns = self.tokenizer(), {"Frage": "instruction", "antwort": "output"}
        record = {"Frage": "Why?", "Antwort": "So", "System": "Be brief"}
        table = self.file("a.txt", "Frage;Antwort;system\nWhy?;So;Be brief\n")
        for path in (table, self.lines(record), self.parquet([record])):
            expected = "<system>Be brief<end><user>Why?<end><assistant>|So<end>"
            self.assertEqual(self.learnt(tokenizer, path, columns=columns), [expected])
        with self.assertRaisesRegex(Refused, 'would both be "output"'):
            read(tokenizer, self.lines(record | {"output": "x"}), columns=columns)

    def test_several_files_are_one_data_set(self):
        records = [{"question": f"{i}", "completion": "so"} for i in range(20)]
        flags = ["--model", self.model("llama"), "--column", "prompt=question", "--split", "random"]
        whole = self.losses(*flags, "--data", self.lines(*records))
        parts = [self.lines(*records[:7]), self.parquet(records[7:])]
        self.assertEqual(self.losses(*flags, "--data", *parts), whole)

    def test_a_short_text_does_not_shorten_the_sequences_of_other_files(self):
        short, flags = self.file("short.txt", "A few words only."), ["--model", self.model("llama")]
        with mock.patch.object(self, "usual", ("--precision", "fp32", "--steps", 0)):
            self.assertEqual(self.result(*flags, "--data", TEXT, short)["context"], 256)
            self.result(*flags, "--data", self.chats(), short)
        self.assertNotIn("are split", self.said.getvalue())
        self.assert_refused('no record has the key "body"', *flags, "--column", "text=body")

    def test_tabs_without_quoting_keep_their_rows_and_their_quotation_marks(self):
        path = self.file("a.tsv", 'prompt\tcompletion\na\t"It is\nb\t"So" he said\nc\t12"\n')
        expected = ['a|"It is<end>', 'b|"So" he said<end>', 'c|12"<end>']
        self.assertEqual(self.learnt(self.tokenizer(), path), expected)

    def test_tool_calls_are_learnt_where_the_template_writes_them(self):
        tokenizer = self.tokenizer()
        tools = [{"type": "function", "function": {"name": "add"}}]
        call = {"name": "add", "arguments": {"a": 1}}
        as_text = {"id": "7", "function": call | {"arguments": '{"a": 1}'}}
        calling = {"role": "assistant", "content": None, "tool_calls": [as_text]}
        result = {"role": "tool", "tool_call_id": "7", "content": "2"}
        record = {"messages": [*chat("Add"), calling, result, chat("", "Two")[1]], "tools": tools}
        with self.assertRaisesRegex(Refused, '"tools" cannot be learnt'):
            read(tokenizer, self.lines(record))

        tokenizer.chat_template = (
            "{% for t in tools or [] %}<has {{ t.function.name }}>{% endfor %}"
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
            "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
            "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
        )
        turns = [("human", "Add"), ("function_call", json.dumps(call)), ("observation", "2")]
        turns = [{"from": role, "value": value} for role, value in [*turns, ("gpt", "Two")]]
        sharegpt = {"conversations": turns, "tools": json.dumps(tools)}
        asked = "<has add><user>Add<end><assistant><tool>2<end><assistant>"
        for path in (self.lines(record), self.parquet([record]), self.lines(sharegpt)):
            self.assertEqual(self.learnt(tokenizer, path), [asked + '|add{"a": 1}<end>Two<end>'])

    def test_a_text_in_pieces_has_the_tokens_of_the_whole(self):
        tokenizer = self.tokenizer()
        for text in (TEXT.read_text(), TEXT.read_text().replace("\n", " ")):
            with mock.patch.object(tokens, "PIECE", 200):
                (ours,) = samples_of(read(tokenizer, self.file("a.txt", text)))
            self.assertEqual(ours.tokens.tolist(), tokenizer(text)["input_ids"])

    def test_memory_does_not_grow_with_the_file(self):
        tokenizer, record = self.tokenizer(), {"text": "word", "id": "x" * 100_000}
        for path in [
            self.file("a.txt", TEXT.read_text() * 30),
            self.lines(*[record] * 100),
            self.file("a.json", json.dumps([record] * 100, indent=1)),
            self.file("a.csv", "text,id\n" + f"word,{record['id']}\n" * 100),
        ]:
            tracemalloc.start()
            with mock.patch.object(tokens, "PIECE", 1000):
                read(tokenizer, path)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            self.assertLess(peak, 3 << 20, path.name)

    def test_a_file_or_a_record_past_its_limit_is_refused(self):
        tokenizer, huge = self.tokenizer(), self.file("a.txt", "text")
        os.truncate(huge, 5 << 30)
        with self.assertRaisesRegex(Refused, "over the limit of 4 GiB"):
            read(tokenizer, huge)
        for name, start in (
            ("a.jsonl", '{"text": "a"}\n{"text": "'),
            ("a.json", '[{"text": "'),
            ("a.csv", "text\n"),
        ):
            with self.assertRaisesRegex(Refused, "over the limit of 16 MiB"):
                read(tokenizer, self.file(name, start + "x" * (17 << 20)))

    def test_it_says_what_it_read(self):
        model = self.model("llama")
        path = self.lines(*[QUESTION | {"id": 1}] * 10, QUESTION | {"label": False})
        self.result("--model", model, "--data", path, "--steps", 0)
        own = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        asked, answer = (10 * len(own.encode(each)) for each in ("Why?", "So<end>"))
        self.assertIn(
            'JSON, 10 records with "prompt" and "completion", 1 answers left out by "label", '
            f'ignoring "id". Of {asked + answer} tokens, {answer} count in the loss.',
            self.said.getvalue(),
        )
        self.assertIn("Why?[[So<end>]]", self.said.getvalue())


class Tokens(Reading):
    def model_with(self, change, **settings):
        """Returns it, and its tokenizer as the library tokenizers reads it."""
        model = self.model("llama")
        own = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        change(own)
        own.save(str(model / "tokenizer.json"))
        amend(model / "tokenizer_config.json", **settings)
        return model, own

    def test_the_tokens_are_those_of_the_models_own_file_which_the_export_copies(self):
        def split_letters(own):
            letters = tokenizers.pre_tokenizers.Split("t", "isolated")
            own.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([letters, own.pre_tokenizer])

        model, own = self.model_with(split_letters, tokenizer_class="GPT2Tokenizer")
        (sample,) = samples_of(read(self.tokenizer(model), self.file("a", "to the rest")))
        self.assertEqual(sample.tokens.tolist(), own.encode("to the rest").ids)
        for flags in ([], LORA):
            out = self.folder()
            self.result("--model", model, "--out", out, *flags)
            for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
                self.assertEqual(contents(out)[name], contents(model)[name])

    def test_a_prompt_has_the_tokens_that_it_has_alone(self):
        template = "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
        template += "{% if add_generation_prompt %}assistant {% endif %}"
        model, own = self.model_with(lambda _: None, chat_template=template)
        tokenizer = self.tokenizer(model)
        for record, prompt in [
            ({"prompt": "Say ", "completion": "the"}, "Say "),
            ({"messages": chat("A", "the")}, "user A<end>assistant "),
        ]:
            asked, answer = own.encode(prompt).ids, own.encode("the<end>").ids
            self.assertNotEqual(own.encode(prompt + "the<end>").ids, asked + answer)
            (sample,) = samples_of(read(tokenizer, self.lines(record)))
            self.assertEqual(sample.tokens.tolist(), asked + answer)
            self.assertEqual(sample.counts.tolist(), [0] * len(asked) + [1] * len(answer))

    def test_every_sequence_has_one_start_token_if_the_tokenizer_adds_one(self):
        def add_start(own):
            own.add_special_tokens(["<s>"])
            own.post_processor = tokenizers.processors.TemplateProcessing(
                "<s> $A", special_tokens=[("<s>", own.token_to_id("<s>"))]
            )

        model, own = self.model_with(add_start, bos_token="<s>")
        tokenizer, text = self.tokenizer(model), "All of the work and more of it. " * 4
        whole = own.encode(text + "<end>").ids
        for start in ("", "<s>"):
            plain = windows_of(read(tokenizer, self.file("a.txt", start + text)), 8)
            pieces = windows_of(read(tokenizer, self.lines({"text": start + text})), 8)
            for windows, length in ((plain, (len(whole) - 2) // 7 * 7), (pieces, len(whole))):
                self.assertEqual({each.tokens[0] for each in windows}, {whole[0]})
                labels = [t for each in windows for t in each.tokens[1:][each.counts[1:] == 1]]
                self.assertEqual(labels, whole[1 : length + 1])

    def test_the_export_stops_at_the_token_that_ends_the_trained_answers(self):
        template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>\n{% endfor %}"
        template += "{% if add_generation_prompt %}assistant:{% endif %}"
        model, own = self.model_with(
            lambda own: own.add_special_tokens(["<turn>"]), chat_template=template
        )
        path, saved = self.lines(*[{"messages": chat("A", "yes")}] * 4), self.folder() / "run"
        out, later, adapter = self.folder(), self.folder(), self.folder()
        flags = ["--model", model, "--data", path]
        self.result(*flags, "--steps", 60, "--lr", 0.01, "--out", out, "--save", saved)
        run = self.result("--model", out, "--data", path, "--steps", 0)
        self.assertEqual(run["samples"], [{"prompt": "user:A<turn>\nassistant:", "before": "yes"}])
        self.result("--model", model, "--load", saved, "--steps", 0, "--out", later)
        self.result(*flags, *LORA, "--out", adapter)
        for folder in (out, later, adapter / "base"):
            settings = json.loads((folder / "generation_config.json").read_text())
            self.assertEqual(settings["eos_token_id"], [own.token_to_id("<turn>"), 0])
        settings = json.loads((adapter / "adapter_config.json").read_text())
        self.assertEqual(
            settings["trainable_token_indices"]["lm_head"], [own.token_to_id("<turn>")]
        )

    def test_a_template_that_prints_the_date_gives_the_same_tokens_on_the_next_day(self):
        model = self.model("llama")
        settings = model / "tokenizer_config.json"
        template = json.loads(settings.read_text())["chat_template"]
        amend(settings, chat_template="{{ strftime_now('%d') }}" + template)
        saved = self.folder() / "run"
        flags = ["--model", model, "--data", self.lines(*[{"messages": chat("A", "B")}] * 4)]
        with mock.patch("lowprec_finetune.training.datetime") as clock:
            clock.now.return_value = datetime(2020, 1, 1)
            unbroken = self.losses(*flags, "--steps", 4)
            self.result(*flags, "--save", saved)
            clock.now.return_value = datetime(2020, 1, 2)
            self.assertEqual(self.losses(*flags, "--steps", 4, "--load", saved)[1:], unbroken[3:])
            self.assertNotEqual(self.losses(*flags, "--steps", 4), unbroken)


if __name__ == "__main__":
    unittest.main()
