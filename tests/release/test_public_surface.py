from tests.release.surface import current, recorded


def test_nothing_released_is_gone_or_changed():
    assert sorted(recorded() - current()) == []


def test_what_is_new_has_been_made_public_on_purpose():
    assert sorted(current() - recorded()) == [], "hide it, or run `python -m tests.release.surface`"
