"""What a user's file holds is what a run trains, and the rest is named."""

import json
import math
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import peft
import pyarrow.parquet
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import areno as sdk
from areno.api import ArenoConfig, SamplingParams, TrainSequence, sft_loss_fn
from areno.checkpoint.embeddings import untrained_tokens
from areno.checkpoint.source import Source
from helpers import templates, tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.rows import reply, user
from helpers.servers import serving
from helpers.templates import FAULTS, shown_by_dry_run, trained_in

END, THOUGHT = "<|im_end|>", "<think>\n\n</think>\n\n"
R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name, **how: templates.save(tmp_path_factory.mktemp(name), name, **how))


@pytest.fixture
def dry_run(project, model, no_weights):
    def run(rows, template="qwen2_5", flags="--algo sft", how=succeeds, **options):
        if not isinstance(rows, str):
            write_rows("given.jsonl", rows)
        path = FAULTS / rows if isinstance(rows, str) else "given.jsonl"
        return how(
            f"train --ckpt {model(template, **options)} --dataset-path {path} --dry-run {flags}"
        )

    return run


ONE_STEP = "--max-steps 1 --save-path out"
RL = "--reward length=5 --reward-in-process"


@pytest.mark.parametrize("name", ["content_parts", "value_parts"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [("qwen3", f"{THOUGHT}A pear.{END}"), ("llama3_1", "A pear.<|eot_id|>")],
)
def test_content_in_parts_is_trained_as_its_text(dry_run, name, template, expected):
    output = dry_run(f"{name}.jsonl", template)
    assert trained_in(output) == [[expected]]
    assert "\nName a fruit.<|" in output and "Not used" not in output


def test_ms_swifts_tool_roles_give_a_trained_call_and_an_untrained_result(dry_run):
    output = dry_run("tool_roles.jsonl")
    call = '<tool_call>\n{"name": "stock", "arguments": {"item": "lamp"}}\n</tool_call>'
    assert trained_in(output) == [[call + END, f"41 lamps are left.{END}"]]
    assert '<tool_response>\n{"left": 41}\n</tool_response>' in output


def test_a_developer_message_is_a_system_message(dry_run):
    assert f"system\nAnswer in French.{END}" in dry_run("developer_role.jsonl", "qwen3")


def test_a_message_that_the_template_drops_refuses_its_row(dry_run):
    rows = [{"messages": [{"role": "context", "content": "c"}, user("q"), reply("a")]}]
    assert "does not show a 'context' message" in dry_run(rows, "qwen3", how=areno).output


def test_a_reply_with_no_weight_is_shown_and_not_trained(dry_run):
    output = dry_run("message_weight.jsonl")
    assert trained_in(output) == [[f"Lima.{END}"]] * 2 and output.count("Quito.") == 2


def test_a_replys_weight_scales_its_loss(project, ckpt):
    chat = [user("a"), reply("b") | {"weight": 0.25}, user("c"), reply("d")]
    write_rows("rows.jsonl", [{"messages": chat}])
    succeeds(
        f"train --algo sft --ckpt {ckpt} --dataset-path rows.jsonl --max-steps 1 --save-path out"
    )
    tokens = tiny.tokenizer().apply_chat_template(chat)["input_ids"]
    logprobs = tiny.oracle_logprobs(tiny.oracle(ckpt), tokens).tolist()
    first, last = (
        i for i, token in enumerate(tokens[1:]) if token in tiny.tokenizer().encode("bd")
    )
    total = 0.25 * sum(logprobs[first : first + 2]) + sum(logprobs[last : last + 2])
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(-total / 4, rel=1e-4)


@pytest.mark.parametrize(
    ("template", "row_ends"),
    [
        ("deepseek_r1_distill", f"<think>\n«WHY\n</think>\n\nANS{R1_END}»"),
        ("qwen3_5_think", f"assistant\n<think>\n«WHY\n</think>\n\nANS{END}»"),
        ("glm5_1", "<|assistant|><think>«WHY</think>ANS<|user|>»"),
        ("gemma4_v9", "thought\n<channel|>«<think>\nWHY\n</think>\n\nANS<turn|>»"),
    ],
)
def test_reasoning_in_a_response_is_trained_after_the_real_prompt(dry_run, template, row_ends):
    (row,) = shown_by_dry_run(dry_run("think_in_response.jsonl", template))
    assert row.endswith(row_ends)


def test_reasoning_that_the_template_cannot_show_is_named(dry_run):
    output = dry_run("reasoning.jsonl")
    assert "Not used: the reasoning of a reply" in output and trained_in(output) == [[f"42{END}"]]


def test_rendered_text_gets_one_start_token(dry_run):
    output = dry_run("rendered_text.jsonl", "llama3_1", bos="<|begin_of_text|>", adds_bos=True)
    (row,) = lines(FAULTS / "rendered_text.jsonl")
    assert shown_by_dry_run(output)[0].replace("«", "") == row["text"] + "»"


@pytest.mark.parametrize("column", ["system", "system_prompt"])
def test_a_rendered_prompt_is_not_wrapped_again_for_its_system_column(dry_run, column):
    prompt = f"<|im_start|>system\nBe brief.{END}\n<|im_start|>user\nq{END}\n"
    prompt += "<|im_start|>assistant\n"
    rendered = dry_run([{column: "Be brief.", "prompt": prompt, "response": "42"}])
    plain = dry_run([{column: "Be brief.", "prompt": "q", "response": "42"}])
    assert shown_by_dry_run(rendered) == shown_by_dry_run(plain) == [f"{prompt}«42{END}»"]
    assert f"'{column}'" in rendered and f"'{column}'" not in plain


@pytest.mark.parametrize(
    ("algo", "columns"),
    [
        ("sft", {"response": [reply("42")]}),
        ("kto", {"response": [reply("42")], "label": True}),
        ("dpo", {"chosen": [reply("42")], "rejected": [reply("7")]}),
    ],
)
def test_messages_cannot_follow_a_rendered_prompt(dry_run, algo, columns):
    rows = [{"prompt": f"<|im_start|>user\nq{END}\n<|im_start|>assistant\n"} | columns]
    result = dry_run(rows, flags=f"--algo {algo}", how=areno)
    assert result.exit_code and "Give both as text, or both as messages" in result.output
    assert "each sampled response" in dry_run(rows, flags=f"--algo grpo {RL}")


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "deepseek_r1_distill"])
def test_sampling_continues_a_prefill(dry_run, template):
    (row,) = shown_by_dry_run(dry_run("assistant_prefill.jsonl", template, f"--algo grpo {RL}"))
    assert row.endswith("Step one:«each sampled response»")


def test_a_prefill_that_opens_the_reasoning_opens_it_once(dry_run):
    rows = [{"prompt": [user("q"), reply("<think>\nFirst")]}]
    for template in ("qwen3", "qwen3_5_think"):
        (row,) = shown_by_dry_run(dry_run(rows, template, RL))
        assert row.endswith("assistant\n<think>\nFirst«each sampled response»")


def test_a_rows_template_options_are_used_or_named(dry_run):
    assert f"{THOUGHT}«each" in dry_run("row_template_kwargs.jsonl", "qwen3", RL)
    assert "Not used: the option 'enable_thinking'" in dry_run(
        "row_template_kwargs.jsonl", flags=RL
    )


def test_a_system_prompt_column_is_read_and_another_column_is_named(dry_run):
    output = dry_run("system_prompt_column.jsonl")
    assert f"system\nTalk like a sailor.{END}" in output and "Not used: the column 'id'." in output


def test_a_chat_written_as_json_text_is_read(dry_run):
    assert f"user\nHi{END}" in dry_run("prompt_as_json.jsonl", flags=RL)


def test_a_row_labelled_false_is_left_out(dry_run):
    output = dry_run("boolean_label.jsonl")
    assert "cold" in output and "hot" not in output and "Not used" not in output
    assert "Skipping 1 row" in output and "line 2: its 'label' is false" in output


def test_a_false_label_beside_the_answer_no_is_no_verdict(dry_run):
    assert trained_in(dry_run([{"prompt": "q", "response": "No", "label": False}])) == [
        [f"No{END}"]
    ]


def test_parquets_padding_is_not_trained(dry_run, project):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"c": "x"}, {"n": 3})]
    rows = [{"messages": [user("q"), reply("") | {"tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "calls.parquet")
    expected = [[f"<tool_call>\n{json.dumps(call)}\n</tool_call>{END}"] for call in calls]
    assert trained_in(dry_run(str(project / "calls.parquet"))) == expected


def test_a_reply_continues_a_prefill(dry_run):
    (row,) = shown_by_dry_run(
        dry_run([{"prompt": [user("q"), reply("Sure,")], "completion": [reply(" yes")]}])
    )
    assert row.endswith(f"assistant\nSure,« yes{END}»")


def test_words_of_a_header_in_a_row_do_not_make_it_the_header(dry_run):
    output = dry_run("header_words_in_row.csv", flags=RL)
    assert f"user\nWhat is 2+3?{END}" in output and "5 rows to train on" in output


def test_a_pair_may_hold_its_own_prompt(dry_run):
    output = dry_run("implicit_prompt_pair.jsonl", flags="--algo dpo")
    assert trained_in(output) == [[f"A wren.{END}"], [f"A trout.{END}"]]
    assert f"user\nName a bird.{END}" in output
    rows = [{"chosen": "The sky is blue.", "rejected": "The sky is red."}]
    assert trained_in(dry_run(rows, flags="--algo dpo")) == [["blue.</s>"], ["red.</s>"]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), reply("good")], "rejected_response": "bad"},
        {
            "input": {"messages": [user("q")]},
            "preferred_output": [reply("good")],
            "non_preferred_output": [reply("bad")],
        },
    ],
)
def test_ms_swifts_and_openais_pairs_are_read(dry_run, row):
    output = dry_run([row], flags="--algo dpo")
    assert trained_in(output) == [[f"good{END}"], [f"bad{END}"]] and "Not used" not in output


def test_a_pair_may_part_early_under_a_template_that_rewrites_history(project, model):
    sides = {
        side: [user("q"), reply(side), user("r"), reply("end")] for side in ("chosen", "rejected")
    }
    write_rows("rows.jsonl", [sides])
    succeeds(f"train --algo dpo --ckpt {model('qwen3')} --dataset-path rows.jsonl {ONE_STEP}")
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(math.log(2))


def test_token_ids_are_trained_where_they_have_labels(project, model):
    ckpt = model("qwen2_5")
    succeeds(f"train --algo sft --ckpt {ckpt} --dataset-path {FAULTS}/token_ids.jsonl {ONE_STEP}")
    (row,) = lines(FAULTS / "token_ids.jsonl")
    expected = tiny.oracle(ckpt)(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("bad", "total", "starts"), [(1, 2, True), (28, 1000, True), (4, 20, False)]
)
def test_a_few_empty_rows_are_skipped_and_many_refuse_the_file(dry_run, bad, total, starts):
    rows = [{"instruction": f"q{n}", "input": "", "output": "a" * (n >= bad)} for n in range(total)]
    result = dry_run(rows, how=areno, flags="--algo sft" + " --eval-share 0" * starts)
    assert (result.exit_code == 0) == starts and "line 1: 'response' is empty" in result.output
    counts = (
        [f"Skipping {bad} row", f"\n{total - bad} rows to"] if starts else [f"{bad} of the {total}"]
    )
    assert all(count in result.output for count in counts)


def test_a_rare_field_is_named_though_the_sample_of_rows_misses_it(dry_run):
    rows = [{"messages": [user(f"q{n}"), reply("a")]} for n in range(3000)]
    rows[1001]["messages"][0]["mood"] = "sad"
    rows[2001]["messages"].append(user("thanks"))
    output = dry_run(rows)
    assert "the field 'mood' of a message" in output and "first given.jsonl, line 1002" in output
    assert "Not used: the messages after the last trained reply" in output


def test_tools_are_served_as_they_were_trained_on_a_template_without_markup(project, model):
    flags = "--algo sft --max-steps 120 --lr 1e-2 --lr-decay-style constant --save-interval 999"
    path = FAULTS / "tool_roles.jsonl"
    output = succeeds(
        f"train --ckpt {model('smollm2')} --dataset-path {path} --save-path out {flags}"
    )
    assert "no markup for tools" in output
    tools, question = json.loads(lines(path)[0]["tools"]), [user("How many lamps are left?")]
    with serving("out") as client:
        answer = client.chat.completions.create(
            model="m", messages=question, tools=tools, temperature=0, max_tokens=99
        )
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("stock", {"item": "lamp"})
    old, new = (
        transformers.AutoTokenizer.from_pretrained(f) for f in (model("smollm2"), "out/final")
    )
    assert json.dumps(tools[0]) in new.apply_chat_template(question, tools=tools, tokenize=False)
    assert new.apply_chat_template(question) == old.apply_chat_template(question)


@pytest.mark.parametrize("lora", [False, True])
def test_a_base_models_end_of_turn_becomes_a_stop_token(project, lora):
    base = templates.save(project / "base", "qwen2_5_base", ["<|endoftext|>"], eos="<|endoftext|>")
    write_rows("rows.jsonl", [{"prompt": "q", "response": "a"}])
    flags = "--lora-rank 2 --max-steps 1" if lora else "--max-steps 30 --lr 1e-2"
    succeeds(f"train --algo sft --ckpt {base} --dataset-path rows.jsonl --save-path out {flags}")
    saved = "merged" if lora else "out/final"
    if lora:
        succeeds("export out/final merged --merge")
    else:
        with sdk.Trainer(1, saved) as trainer:
            (result,) = trainer.rollout_batch(["q"], 1, SamplingParams(greedy=True))
        assert (result.sequences[0].text, result.sequences[0].finish_reason) == ("a", "stop")
    stops = transformers.GenerationConfig.from_pretrained(saved).eos_token_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"<|endoftext|>", END}


def test_a_token_without_an_embedding_is_named_before_loading(project, own_ckpt, no_weights):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(own_ckpt)
    command = f"train --algo sft --ckpt {own_ckpt} --dataset-path rows.jsonl --dry-run"
    assert "no embedding for its added tokens '<new>'" in succeeds(command)
    write_rows("rows.jsonl", [{"prompt": "q", "response": "<new>"}])
    result = areno(command)
    assert result.exit_code == 1 and "'<new>' was added" in result.output


@pytest.mark.parametrize("row", [None, "zero", "mean", "neighbour"])
def test_lora_trains_an_end_of_turn_that_was_never_trained(project, own_ckpt, row):
    tensors = load_file(own_ckpt / "model.safetensors")
    matrix = tensors["model.embed_tokens.weight"]
    rows = {None: matrix[0], "zero": 0, "mean": matrix.mean(0), "neighbour": matrix[2] * 1.01}
    matrix[tiny.EOS] = rows[row]
    save_file(tensors, own_ckpt / "model.safetensors")
    output = succeeds(
        f"train --algo sft --ckpt {own_ckpt} --dataset-path rows.jsonl --lora-rank 2 --max-steps 1"
    )
    assert ("--lora-trainable-tokens <|end|>" in output) == bool(row) and "Warning" not in output
    (adapter,) = Path("runs").glob("*/final/adapter_model.safetensors")
    assert any("trainable_tokens" in name for name in load_file(adapter)) == bool(row)
    own = "--lora-rank 2 --max-steps 1 --lora-trainable-tokens q"
    output = succeeds(f"train --algo sft --ckpt {own_ckpt} --dataset-path rows.jsonl {own}")
    assert ("'<|end|>', which ends a turn, looks untrained" in output) == bool(row)


def test_a_real_instruct_models_end_of_turn_counts_as_trained(smollm):
    source = Source(smollm)
    assert untrained_tokens(source, [source.tokenizer.eos_token_id]) == set()


def peft_adapter(model, folder):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained(folder)
    return adapted


def test_an_adapters_template_in_its_tokenizer_config_is_kept(project, ckpt):
    peft_adapter(tiny.oracle(ckpt), "adapter")
    template = "own:" + tiny.TEMPLATE
    Path("adapter/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    succeeds("export adapter merged --merge")
    succeeds("run recipe.toml --max-steps 1 --lora-adapter-path adapter")
    with sdk.Trainer(
        1, ckpt, custom_config=ArenoConfig(lora={"adapter_path": "adapter"})
    ) as trainer:
        trainer.save_checkpoint("by_sdk")
    for saved in ("merged", "out/final", "by_sdk"):
        assert Path(saved, "chat_template.jinja").read_text() == template


def test_an_adapter_made_on_the_text_model_fits_the_model_with_vision(project, family):
    ckpt = family("qwen3.5", True)
    text = transformers.AutoModelForCausalLM.from_pretrained(ckpt)
    text.lm_head.weight = text.model.embed_tokens.weight  # only the outer config says it is tied
    adapted = peft_adapter(text, "adapter")
    assert "language_model" not in str([*load_file("adapter/adapter_model.safetensors")])
    assert "language_model" in str([*load_file(ckpt / "model.safetensors")])
    tokens = [30, 31, 32, 33, 34]
    with sdk.Trainer(
        1, ckpt, custom_config=ArenoConfig(lora={"adapter_path": "adapter"})
    ) as trainer:
        (scores,) = trainer.score_logprobs("actor", [tokens])
    assert scores[1:] == pytest.approx(tiny.oracle_logprobs(adapted, tokens).tolist(), abs=1e-4)


def test_an_export_has_the_code_that_its_config_names(project, family):
    source = shutil.copytree(family("ling2"), project / "ling")
    tiny.edit_json(source / "config.json", auto_map={"AutoConfig": "configuration_own.Own"})
    (source / "configuration_own.py").write_text("from .own_base import Base\nclass Own(Base): ...")
    (source / "own_base.py").write_text(
        "from transformers import PretrainedConfig\n"
        "class Base(PretrainedConfig): model_type = 'bailing_moe'"
    )
    (source / "my_script.py").write_text("")
    with sdk.Trainer(1, source) as trainer:
        trainer.train([TrainSequence(tokens=[30, 31])], sft_loss_fn)
        trainer.save_checkpoint("saved")
    assert {path.name for path in Path("saved").glob("*.py")} == {
        "configuration_own.py",
        "own_base.py",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(project / "modules")
        )
        config = transformers.AutoConfig.from_pretrained("saved", trust_remote_code=True)
    assert type(config).__name__ == "Own"


def test_held_out_rows_come_from_the_test_split_and_an_overlap_is_counted(project, ckpt):
    Path("ds").mkdir()
    write_rows("ds/train.jsonl", [{"prompt": f"q{n}", "answer": "1"} for n in range(9)])
    write_rows("ds/test.jsonl", [{"prompt": text, "answer": "2"} for text in ("q1", "x", "y")])
    Path("ds/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n"
        + "".join(f"  - split: {s}\n    path: {s}.jsonl\n" for s in ("train", "test"))
        + "---"
    )
    for path in ("ds", "ds:main"):
        output = succeeds(
            f"run recipe.toml --dataset-path {path} --eval-dataset-path {path} --dry-run"
        )
        assert (
            "9 rows to train on, and 3 held out" in output and "1 of the 3 held-out rows" in output
        )
        flags = "--reward exact_match --reward-in-process --max-new-tokens 1"
        assert "3 samples of 3 rows" in succeeds(
            f"eval --ckpt {ckpt} --dataset-path {path} {flags}"
        )
    assert "10 of the 10 held-out" in succeeds(
        "run recipe.toml --eval-dataset-path rows.jsonl --dry-run"
    )


def test_a_model_that_transformers_cached_opens_offline(tmp_path, smollm):
    """The hub lists a file that we would fetch, and that `transformers` does not."""
    folder = Source(smollm).folder
    copy = shutil.copytree(
        folder.parents[1],
        tmp_path / folder.parents[1].name,
        ignore=shutil.ignore_patterns("blobs", "*.safetensors", "onnx"),
    )
    assert [*copy.glob("trees/*")], "The cache has no listing, so nothing could be found lacking."
    (copy / "snapshots" / folder.name / "merges.txt").unlink()
    program = (
        "from areno.checkpoint.source import Source\n"
        f"print(Source({smollm!r}).config['model_type'])"
    )
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=variables).strip() == b"llama"
    )
