"""Plain text is cut into chunks that fill the context, and all of it is trained."""

import json
import random
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import areno
from areno.base.records import SETTINGS_FILE
from areno.plugin import Chat, Step
from areno_algos.chunks import cut, encode_chunks
from helpers import runs, tiny
from helpers.commands import lines, succeeds, write_rows
from helpers.templates import FAULTS


def document(words, seed=0):
    draw = random.Random(seed)
    vocabulary = ["tide", "boat", "harbour", "waits", "größer", "twice.", "day.\n", "end.\n\n"]
    return " ".join(draw.choices(vocabulary, k=words))


@pytest.fixture(scope="module")
def chat(smollm):
    return Chat(transformers.AutoTokenizer.from_pretrained(smollm))


@pytest.fixture
def trained(monkeypatch):
    """The tokens of each sequence that a run trains on."""
    seen, train = [], Step.train

    def watched(step, rows, *rest, **options):
        seen.extend(row.tokens for row in rows)
        return train(step, rows, *rest, **options)

    monkeypatch.setattr(Step, "train", watched)
    return seen


@given(
    st.lists(st.sampled_from(["the", " ", "\n", "字", "🙂", "x" * 30, "=" * 90])),
    st.integers(8, 40),
)
def test_chunks_fit_and_hold_each_character_once(chat, parts, limit):
    text = "".join(parts * 5)
    chunks = [text[start:end] for start, end in cut(chat, text, limit)]
    assert "".join(chunks) == text
    assert all(len(chat.encode(chunk)) < limit for chunk in chunks)


def test_chunks_fill_the_limit_and_only_the_last_ends_the_text(chat):
    chat = chat.with_options({}, print)
    chat.token_limit = 256
    *full, last = (each.tokens for each in encode_chunks(chat, document(3000), False, True))
    assert all(0.88 * 256 <= len(tokens) <= 256 for tokens in full)
    assert chat.decode([t for each in (*full, last) for t in each]) == document(3000) + "<|im_end|>"


def test_long_rows_beside_short_ones_are_trained_whole(project, byte_ckpt, trained):
    rows = lines(FAULTS / "long_text_dropped.jsonl") + [{"text": document(900, n)} for n in (1, 2)]
    write_rows("rows.jsonl", rows)
    flags = "--max-context-len 128 --epochs 1 --eval-share 0 --no-shuffle"
    output = succeeds(f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl {flags}")
    tokenizer = tiny.byte_tokenizer()
    texts = tokenizer.decode([t for each in trained for t in each]).split(tokenizer.eos_token)
    assert texts == [*(row["text"] for row in rows), ""]
    assert "Skipp" not in output and "Not used" not in output
    assert max(map(len, trained)) <= 128 and sum(map(len, trained)) > 0.8 * 128 * (len(trained) - 8)


def test_a_folder_of_documents_lowers_the_held_out_loss_and_resumes(project, byte_ckpt):
    Path("notes").mkdir()
    for number in range(3):
        Path(f"notes/{number}.md").write_text(document(500, number))
    command = f"train --ckpt {byte_ckpt} --dataset-path notes --chunk-tokens 128 --lr 3e-3"
    succeeds(f"{command} --max-steps 8 --save-path whole")
    losses = [line["eval/loss"] for line in lines("whole/metrics.jsonl") if "eval/loss" in line]
    assert losses[-1] < losses[0] - 0.5
    succeeds(f"{command} --max-steps 4 --lr-decay-steps 8 --save-path cut")
    succeeds("train --resume --save-path cut --max-steps 8")
    assert runs.tensors("cut") == runs.tensors("whole")


@pytest.mark.parametrize(("words", "tokens"), [(12_000, 512), (60_000, 2048), (400_000, 8192)])
def test_the_default_is_the_context_unless_that_leaves_few_chunks(project, smollm, words, tokens):
    Path("book.txt").write_text(document(words))
    output = succeeds(f"train --ckpt {smollm} --dataset-path book.txt --dry-run")
    assert f"--chunk-tokens {tokens}" in output and "held-out rows" in output


def test_a_rendered_chat_is_never_cut(chat):
    chat = chat.with_options({}, print)
    chat.token_limit = 64
    text = f"<|im_start|>user\n{document(90)}<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>"
    assert len(encode_chunks(chat, text, False, True)) == 1
    assert (
        len(encode_chunks(chat, f"A chat is written in the following way: {text}", False, True)) > 1
    )


def test_a_named_column_is_cut_and_max_rows_counts_chunks(project, byte_ckpt, trained):
    rows = [{"Body": document(900), "id": 1}]
    settings = {
        "text_key": "body",
        "chunk_tokens": 64,
        "max_rows": 3,
        "epochs": 1,
        "shuffle": False,
    }
    areno.train(ckpt=byte_ckpt, dataset=rows, **settings)
    text = tiny.byte_tokenizer().decode([t for each in trained for t in each])
    assert len(trained) == 3 and len(text) > 150 and document(900).startswith(text)


def test_a_run_of_format_1_goes_on_skipping_its_long_rows(project, byte_ckpt):
    write_rows("rows.jsonl", [*lines(FAULTS / "long_text_dropped.jsonl"), {"text": document(900)}])
    flags = f"--ckpt {byte_ckpt} --dataset-path rows.jsonl --max-context-len 128 --save-path old"
    succeeds(f"train {flags} --max-steps 1 --chunk-tokens 0")
    stored = json.loads((path := Path("old", SETTINGS_FILE)).read_text())
    del stored["chunk_tokens"]
    stored["given"].remove("chunk_tokens")
    path.write_text(json.dumps(stored | {"format_version": 1}))
    assert "Skipping 1 row" in succeeds(f"train {flags} --max-steps 2 --resume")


@pytest.mark.slow
def test_one_command_lowers_a_base_models_loss_on_a_folder(project, shared):
    folder = shared / "tinyshakespeare"
    succeeds(f"train --ckpt HuggingFaceTB/SmolLM2-135M --dataset-path {folder} --save-path a")
    losses = [line["eval/loss"] for line in lines("a/metrics.jsonl") if "eval/loss" in line]
    assert losses[-1] < losses[0] - 0.05
