"""Nothing public may go away, and nothing becomes public by accident."""

import pytest

import areno
from areno import api, plugin
from helpers import surface


def test_the_public_surface_is_whole_and_listed():
    promised, offered = surface.SNAPSHOT.read_text().splitlines(), surface.current()
    assert surface.broken(promised, offered) == []
    assert sorted(offered) == promised, "If these are meant to be public for good, run `make docs`."


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=None, *, e=3, c=2)", True),
        ("f(a, b=1, c=2)", True),
        ("f(a=0, b=1, *, c=2, **kwargs)", True),
        ("f(a, b, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, is_kept):
    assert (not surface.broken(["f(a, b=1, *, c=2)"], [now])) == is_kept


def test_a_method_that_plugins_override_may_gain_nothing():
    assert surface.broken(["a.step fixed(x)"], ["a.step fixed(x, y=1)"]) == ["a.step fixed(x)"]


def test_a_parameter_may_not_stop_being_a_keyword():
    was, now = (f"f{surface.parameters(f)}" for f in (lambda a: a, lambda a, /: a))
    assert surface.broken([was], [now]) == ["f(a)"]


def test_a_property_may_not_become_a_method():
    assert surface.broken(["a.size"], ["a.size()"]) == ["a.size"]


def test_a_name_that_was_loaded_does_not_show_up_in_areno():
    assert plugin.Attention and api.TrainSequence
    assert not {"Attention", "TrainSequence"} & vars(areno).keys()
    with pytest.raises(AttributeError, match=r"'areno\.plugin' has no attribute 'Trainer'"):
        _ = plugin.Trainer
