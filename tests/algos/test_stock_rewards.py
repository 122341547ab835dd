"""The rewards that come with areno-algos score answers as documented."""

import pytest

from areno.api import RewardRecord
from areno.base.errors import ArenoError
from areno.rewards.spec import RewardSpec
from helpers.commands import lines


def score(spec, text, answer=None):
    tokens = [0] * len(text)
    record = RewardRecord(
        prompt="",
        completion="",
        final_answer=text,
        answer=answer,
        tokens=tokens,
        loss_mask=[True] * len(text),
    )
    return RewardSpec.parse(spec).load()(record)


@pytest.mark.parametrize("spec", ["math", "examples/math/math_verify_reward.py"])
@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So she has 72 clips.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("So she has 24 clips.", "48/2 = <<48/2=24>>24\n#### 72", 0),
        ("It is $1,250.", "#### 1,250", 1),
        (r"$\boxed{0.5}$", r"\frac{1}{2}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("7", "007", 1),
        ("-3", -3, 1),
        ("", "5", 0),
    ],
)
def test_the_math_reward_compares_final_answers(root, monkeypatch, spec, text, answer, expected):
    monkeypatch.chdir(root)
    assert score(spec, text, answer) == expected


@pytest.mark.parametrize(
    ("written", "value", "other"),
    [
        ("\uff11", "1", "2"),
        ("\uff0d\uff11\uff12\uff0e\uff15", "-12.5", "12.5"),
        ("\uff11\uff0c\uff10\uff10\uff10", "1000", "1"),
        ("\uff13\uff0f\uff14", "0.75", "3"),
        ("\uffe5\uff15", "5", "6"),
        ("\u0663\u066b\u0665", "3.5", "35"),  # Arabic
        ("\u096a\u0968", "42", "4"),  # Devanagari
        ("\U0001d7d5", "7", "1"),  # bold
        ("\u22123", "-3", "3"),
        ("\u20133", "-3", "3"),  # an en dash
        ("\u200f1\u200b2", "12", "2"),  # invisible marks
        ("1\u202f000", "1000", "1"),
        ("12\u00a0345", "12345", "357"),
        ("⑫", "12", "2"),
        ("Ⅻ", "12", "2"),
        ("2³", "8", "23"),
        ("2³", "8", "2"),
        ("2¹⁰", "1024", "210"),
        ("2⁻¹", "0.5", "1"),
        ("½", "0.5", "12"),
        ("1½", "1.5", "5.5"),
        ("-1 ½", "-1.5", "-0.5"),
    ],
)
def test_math_reads_unicode_numbers_by_their_value(written, value, other):
    for form in ("{}", "The answer is {}.", r"So \boxed{{{}}}", "<answer>{}</answer>"):
        text = form.format(written)
        assert (score("math", text, value), score("math", text, other)) == (1, 0), text
        assert (score("math", value, text), score("math", other, text)) == (1, 0), text


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("答案是\uff11\uff12。", "12"),
        ("3+4=7\uff0c7是答案", "7"),
        ("It covers 5 m².", "5"),
        ("x² + 1", "1 + x^2"),
        ("(x + 1)²", "x^2 + 2x + 1"),
        ("2√3", r"\sqrt{12}"),
        (r"\boxed{\sqrt{x + 1}}", "√(1 + x)"),
        ("Pages 3\u20135 give 7.", "7"),
    ],
)
def test_math_finds_a_number_among_other_unicode(text, answer):
    assert score("math", text, answer) == 1


@pytest.mark.parametrize(
    "answer",
    [
        *("1,2", "-1,25", "0,5", "10,20", "1234,567", "3,1416", "1,23,456", "\uff11\uff0c\uff12"),
        *("x=1,5", "1,5 kg", r"1,5\%", "€1,50", "1,5 apples", "$1,2$", r"So \boxed{1,2}."),
        *("3 - 2\n#### 1,2", "The answer is 1,2.", "<answer>1,2</answer>", ["3", "1,2"]),
    ],
)
def test_math_refuses_an_answer_whose_comma_is_ambiguous(answer):
    with pytest.raises(ArenoError, match=r"ambiguous.* 1\.2.* 1, 2"):
        score("math", "1.2", answer)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("1, 2", "1,2", "1.2"),
        ("(1,2)", "(1, 2)", "1.2"),
        (r"\{1,2\}", "2, 1", "1.2"),
        ("1,2,3", "3, 2, 1", "1.2"),
        ("1,-2", "-2, 1", "1"),
        ("1.5,2.5", "2.5, 1.5", "1.5"),
        ("1,250", "1250", "1.25"),
        (r"10,\!080", "10080", "10.08"),
        ("1.234,5", "1234.5", "1.234, 5"),
        ("1,05", "1.05", "1, 5"),
        ("1{,}5", "1.5", "1, 5"),
        (r"With $n=1,2$ we get \boxed{3}", "3", "1.2"),
    ],
)
def test_math_gives_any_other_comma_one_meaning(answer, right, wrong):
    assert [score("math", rf"\boxed{{{text}}}", answer) for text in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("12 345", "12345", "357"),
        ("-1 000.5", "-1000.5", "-1.5"),
        (r"12\,345", "12345", "357"),
        ("1.234.567", "1234567", "1.234"),
    ],
)
def test_math_reads_other_separators_of_thousands(answer, right, wrong):
    assert [score("math", text, answer) for text in (right, wrong)] == [1, 0]
    for form in ("<answer>{}</answer>", r"So \boxed{{{}}}"):
        text = form.format(answer)
        assert score("math", text, right) == score("math", right, text) == 1, text


def test_math_refuses_an_answer_with_only_a_space_between_two_numbers():
    with pytest.raises(ArenoError, match="ambiguous"):
        score("math", "3", "1 2")


def test_math_accepts_each_gsm8k_solution_and_not_its_neighbours(shared):
    answers = [row["answer"] for row in lines(shared / "gsm8k/test.jsonl")[:150]]
    finals = [answer.split("#### ")[1] for answer in answers]
    for answer, final, other in zip(answers, finals, finals[1:], strict=False):
        assert score("math", f"The answer is {final}.", answer) == 1
        assert score("math", f"The answer is {other}.", answer) == (other == final)


@pytest.mark.parametrize(
    ("spec", "text", "answer", "expected"),
    [
        ("exact_match", " 007\n", "007", 1),
        ("math", "0.00001", 1e-5, 1),
        ("math", "<answer>30</answer>", "30", 1),
        ("math", "It is not 5. <answer> x = 30 </answer> 7", "30", 1),
        ("math", "<answer>It makes 30 apples.</answer>", "30", 1),
        ("math", r"<answer>2\sqrt{3}</answer>", "2", 0),
        ("math", r"<answer>2\sqrt{3} \text{ cm}</answer>", "2", 0),
        ("math", "<answer>2 million</answer>", "2", 0),
        ("math", "<answer>2 pi</answer>", "2", 0),
        ("math", "<answer>30 apples</answer>", "30", 1),
        ("math", "<answer>**5**</answer>", "5", 1),
        ("math", "<answer>5.</answer>", "5", 1),
        ("math", r"Use <answer></answer> tags. \boxed{5}", "5", 1),
        ("math", r"\boxed{£1,200}", "1200", 1),
        ("math", r"She makes \$18.", "18", 1),
        ("math", r"2\sqrt{3}", r"2\sqrt{3}", 1),
        ("exact_match", "paris", '["Paris", "paris"]', 1),
        ("exact_match", "#### Title", "#### Title", 1),
        ("math", "18", r"\$18", 1),
        ("math", "She makes $18.", "$18", 1),
        ("math", "19", r"\$18", 0),
        ("math", "1234.5", "1.234,5", 1),
        ("math", "1.25", "1,250", 0),
        ("exact_match", "7", "007", 0),
        ("exact_match", "<think>a</think>b", ["c", "b"], 1),
        ("math", "<think>maybe 5</think> 6", "5", 0),
        ("math", "<think>maybe 5", "5", 0),
        ("regex=^a.*=b$", "a\n=b", None, 1),
        ("regex=^a", "ba", None, 0),
        ('json_schema={"required": ["a"]}', '```json\n{"a": 1}\n```', None, 1),
        ('json_schema={"required": ["a"]}', '{"b": 1}', None, 0),
        ("json_schema", "NaN", None, 0),
        ("length=4", "abcd", None, 1),
        ("length=4", "abcde", None, 0.75),
        ("length=4", "a" * 9, None, 0),
    ],
)
def test_the_other_stock_rewards_score_as_documented(spec, text, answer, expected):
    assert score(spec, text, answer) == expected


@pytest.mark.parametrize("repeated", ["\\( ", "\\[ ", "1 "])
def test_math_verify_is_not_given_the_repetitions_that_it_is_slow_on(repeated, monkeypatch):
    import math_verify

    seen, parse = [], math_verify.parse
    monkeypatch.setattr(math_verify, "parse", lambda text: seen.append(text) or parse(text))
    assert score("math", f"We see {repeated * 10_000} so it is $\\boxed{{42}}$.", "42") == 1
    assert max(text.count(repeated) for text in seen) < 100
