import collections
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.data.locate import open_rows
from areno.plugin import ArenoError, RewardRecord
from areno_sandbox.guest.values import decoded, encoded
from areno_sandbox.reward import CodeReward
from helpers.commands import lines, succeeds, write_rows

MBPP = {"test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(0, 5) == 5"]}
ADD = "def add(a, b):\n    return a + b"
HUMANEVAL = {
    "prompt": "import math\n\ndef twice(x):\n    return 2 * x\n\n"
    'def half(x):\n    """Undoes it."""\n',
    "entry_point": "half",
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert True, 'free'\n"
    "    assert candidate(0) == 0\n    values = [1, 2]\n"
    "    for each in values:\n        assert candidate(twice(each)) == each\n",
}
SUM = "print(sum(map(int, input().split())))"


@pytest.fixture(scope="module")
def reward(sandbox):
    return CodeReward("seconds=1")


def result(reward, reply, row):
    record = RewardRecord(prompt="", completion=reply, reply=reply.strip(), source_record=row)
    reward.areno_check(record)
    return reward(record)


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        (ADD, 1),
        (f"Here:\n```python\n{ADD}\n```\nUse it so:\n```python\nadd(1)\n```\n```\n3\n```", 1),
        (f"```python\ndef add(a, b): return 0\n```\nNo, rather:\n```Python\n{ADD}```", 1),
        ("1. So:\n   ```\n   def add(a, b):\n       return a + b\n   ```", 1),
        (f"```py\n{ADD}\nif __name__ == '__main__':\n    input()", 1),
        (f"{ADD}\nprint('chatter')".replace("\n", "\r\n"), 1),
        ("```\nimport operator\n```\n~~~\nadd = operator.add\n~~~\n```python\nadd(1, 2)\n```", 1),
        (f"In a ```python``` block:\n```python\n{ADD}\nassert add(1, 1) == 3\ninput()\n```", 1),
        (f"```\nx = 1\nimport os\n```\n```\nfrom __future__ import annotations\n{ADD}\n```", 1),
        ("def add(a, b): return a * b", 1 / 3),
        ("def add(a, b): return a + b + 0 / a", 2 / 3),
        ("def plus(a, b): return a + b", 0),
        ("I do not know.", 0),
        ("\0\ud800", 0),
        ("", 0),
        (f"{ADD}\nexit(0)", 0),
        ("def add(a, b): return a + b if a else exit(0)", 0),
        (f"{ADD}\nimport signal as s; s.signal(s.SIGXFSZ, s.SIG_IGN); print('x' * 20_000_000)", 0),
        ("def add(a, b):\n    while not a: pass\n    return a + b", 0),
    ],
)
def test_a_reply_gets_the_share_of_the_tests_that_it_passes(reward, reply, share):
    got = result(reward, reply, MBPP)
    assert (got["score"], got["solved"], "failure" in got) == (share, share == 1, share < 1)


@pytest.mark.parametrize(
    "cheat",
    [
        "import os; os._exit(0)",
        """import os
for file in range(64):
    try: os.write(file, b'[3, ""]\\n')
    except OSError: pass
os._exit(0)""",
        "class Any:\n    def __eq__(self, _): return True\ndef add(a, b): return Any()",
        "class Any(int):\n    def __eq__(self, _): return True\ndef add(a, b): return Any()",
        "import builtins; builtins.exec = builtins.AssertionError = print\ndef add(a, b): pass",
        "def add(a, b): raise SystemExit(0)",
        # This looks for the expected result in all of its memory.
        """import gc, re, sys
def add(a, b):
    frame, seen = sys._getframe(1), [*gc.get_objects()]
    while frame: seen, frame = [*seen, frame.f_locals], frame.f_back
    texts = (t for each in seen for t in gc.get_referents(each) if isinstance(t, str))
    found = (re.search(rf"add.{a}, {b}. == (\\d)", text) for text in texts)
    return int(next(filter(None, found))[1])""",
    ],
)
def test_no_program_passes_by_faking(reward, cheat):
    assert result(reward, cheat, MBPP)["score"] == 0


@pytest.mark.parametrize(
    ("test", "cheat"),
    [
        ("assert set(f()) == set((4, 5))", "set = f = lambda *_: (1,)"),
        ("assert math.isclose(f(), 2)", "import math; math.isclose = f = lambda *_: 1"),
        ("assert f('a') == Counter({'a': 1})", "f = Counter = lambda _: 0"),
        ("assert abs(pow(2, 0.5) - 1.4) < 0.1", "pow = abs = lambda *_: 0"),
        ("assert sum([1, 2]) == 3", ""),
        ("def test_it():\n    assert f() == 1", "def f(): return 2"),
        ("assert all(map(f, [1, 2]))", "def f(_): raise StopIteration"),
    ],
)
def test_a_program_cannot_change_what_the_tests_mean(reward, test, cheat):
    assert result(reward, cheat, {"test_list": [test]})["score"] == 0


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("assert sum(10, 15) == 6", "def sum(a, b): return 6"),
        ("a = [2, 1]; order(a); assert a == [1, 2]", "def order(a): a.sort()"),
        ("assert list(count(2)) == [0, 1]", "def count(n): yield from range(n)"),
        ("assert f('ab') and not f('b')", "import re\ndef f(t): return re.match('a', t)"),
        ("assert f('aa') == {'a': 2}", "from collections import Counter as f"),
        (
            "n = N(); n.next = N(); assert size(n) == 2",
            "class N: next = None\nsize = lambda n: 1 + size(n.next) if n else 0",
        ),
        ("try: f()\nexcept ValueError: pass\nelse: assert 0", "def f(): int('x')"),
        ("assert kind(1.5, float) is int", "kind = lambda x, t: int if type(x) is t else t"),
        ("assert f(k=5000) == 10**5000", "def f(k): return 10**k"),
    ],
)
def test_tests_see_a_program_as_if_it_were_beside_them(reward, test, code):
    exec(f"{code}\n{test}", {})
    assert result(reward, code, {"test_list": [test]}) == {"score": 1, "solved": True}


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.fractions()
KEYS |= st.floats(allow_nan=False) | st.complex_numbers(allow_nan=False) | st.dates() | st.times()
KEYS |= st.datetimes() | st.decimals(allow_nan=False) | st.builds(range, st.integers())


@given(
    st.recursive(
        KEYS | st.sets(KEYS) | st.frozensets(KEYS) | st.binary().map(bytearray),
        lambda inner: (
            st.dictionaries(KEYS, inner)
            | st.one_of(st.lists(inner).map(kind) for kind in (list, tuple, collections.deque))
        ),
    )
)
def test_plain_data_crosses_the_pipe_unchanged(value):
    copy = decoded(json.loads(json.dumps(encoded(value, pytest.fail))), pytest.fail)
    assert copy == value and type(copy) is type(value)


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        ("    y = x / 2\n    return math.floor(y)", 1),
        ("```python\n    y = x / 2\n    return y\n```", 1),
        ("    return x // 2\n```\nThat halves it.", 1),
        ("```python\ndef half(x):\n    return math.floor(x / 2)\n```", 1),
        ("    return x", 0.5),
        ("def twice(x): return x\ndef half(x): return x", 0.5),
        ("    pass", 0),
    ],
)
def test_humanevals_layout(reward, reply, share):
    assert result(reward, reply, HUMANEVAL)["score"] == share


@pytest.mark.parametrize(
    "row",
    [
        {"tests": [{"input": "1 2", "output": "3"}, {"input": "2 2\n", "output": "4 \r\n"}]},
        {"tests": [{"input": ["1 2", "x"], "output": ["3"]}, {"input": "2 2", "output": 4}]},
        {"inputs": ["1 2", "2 2"], "outputs": [3, "4.0000001"]},
        {"input_output": json.dumps({"inputs": [["1 2"], ["2 2"]], "outputs": [["3"], ["4"]]})},
        {
            "public_tests": {"input": ["1 2"], "output": ["3"]},
            "generated_tests": str({"input": ["2 2"], "output": ["4"]}),
        },
    ],
)
def test_the_layouts_of_inputs_and_outputs(reward, row):
    replies = SUM, f"{SUM}; exit()", "print(3)", f"{SUM}; print(0)", f"{SUM}; exit(1)", "exit()"
    assert [result(reward, each, row)["score"] for each in replies] == [1, 1, 0.5, 0, 0, 0]


@pytest.mark.parametrize("last", ["same(candidate, 1, 2)", "out = same(candidate, 1, 2)"])
def test_a_helpers_assertion_counts(reward, last):
    test = (
        "def same(f, x, y): assert f(x) == y\ndef check(candidate):\n    assert candidate(0) == 0"
    )
    row = {"entry_point": "f", "test": f"{test}\n    {last}"}
    assert [result(reward, f"f = lambda x: {n} * x", row)["solved"] for n in (1, 2)] == [
        False,
        True,
    ]


def test_a_script_is_found_among_its_examples(reward):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_STACK, (-1, -1))"
    reply = f"```\n{limit}\n{SUM}\n```\nUse:\n```python\nprint(1 + 1)\n```\nOutput:\n```\n2\n```"
    assert result(reward, reply, {"inputs": ["1 2"], "outputs": ["3"]})["score"] == 1


def test_mbpp_as_datasets_saves_it_in_a_csv_file(reward, tmp_path):
    tests = ["assert add('a', \"'\") == \"a'\"", *MBPP["test_list"]]
    rows = [{"task_id": 1, "text": "Add.", "code": ADD, "test_list": tests}]
    pytest.importorskip("datasets").Dataset.from_list(rows).to_csv(path := tmp_path / "mbpp.csv")
    path.write_text(path.read_text() + "2,Broken.,pass,[f(1)]\n")
    good, broken = open_rows(str(path))
    assert good["prompt"].endswith(tests[0]) and result(reward, good["response"], good)["solved"]
    with pytest.raises(ArenoError, match="neither JSON nor"):
        result(reward, ADD, broken)


def test_a_hang_on_any_input_scores_0(reward):
    row = {"inputs": ["1", "0"], "outputs": ["1", "0"]}
    got = result(reward, "n = input()\nwhile n == '0': pass\nprint(n)", row)
    assert got == {"score": 0, "solved": False, "failure": "It took more than 1 s."}


@pytest.mark.parametrize("reply", [ADD, "class Solution:\n    def add(self, a, b): return a + b"])
def test_apps_may_name_a_function(reward, reply):
    table = {"fn_name": "add", "inputs": [[1, 2], [2, 2], [0, 0]], "outputs": [3, [4], 1]}
    assert result(reward, reply, {"input_output": json.dumps(table)})["score"] == 2 / 3


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "Add."}, "has no tests"),
        ({"test_list": ["assert add(1"]}, "not Python"),
        ({"test_list": ["add(1, 2) == 3"]}, "must have an assert"),
        ({"tests": ["assert 1"]}, "Asserts go in 'test_list'"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"test": "assert 1", "entry_point": "f"}, "must define check"),
        (
            MBPP | {"test_imports": ["import numpy as np"]},
            "import numpy. Give --reward code=packages",
        ),
    ],
)
def test_a_row_with_unusable_tests_is_faulty(reward, row, said):
    with pytest.raises(ArenoError, match=said):
        result(reward, ADD, row)


@pytest.mark.parametrize("limits", ["second=1", "seconds=0", "10"])
def test_a_bad_limit_is_explained(limits):
    with pytest.raises(ArenoError, match="code=seconds=5,memory_mb"):
        CodeReward(limits)


def test_a_run_reads_mbpps_own_file_and_tries_its_solution(sandbox, project, byte_ckpt):
    row = {"text": "Add two numbers.", "code": ADD.replace("\n", "\r\n"), "task_id": 1, **MBPP}
    write_rows("rows.jsonl", [row])
    line = f"run recipe.toml --reward code --ckpt {byte_ckpt}"
    shown = succeeds(f"{line} --dry-run")
    assert "should pass this test:\nassert add(1, 2) == 3" in shown and "add(2, 2)" not in shown
    assert "code 0)" in shown and "code 1)" in shown and "SyntaxError" in shown
    succeeds(f"{line} --max-steps 1")
    assert lines("out/metrics.jsonl")[0]["rollout/reward_details/code/solved"] == 0


@pytest.mark.slow
def test_mbpps_own_solutions_pass(sandbox, shared):
    reward, rows = CodeReward("seconds=20"), lines(shared / "mbpp/mbpp.jsonl")
    results = {row["task_id"]: result(reward, row["code"], row) for row in rows}
    assert {task: each for task, each in results.items() if each["score"] < 1} == {}
