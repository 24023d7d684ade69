import pytest

from mirgen.errors import MirgenError
from mirgen.plan.targets import DEFAULT_TARGET, TARGETS, parse_target, target_of


def test_stock_targets():
    assert [target.name for target in TARGETS] == ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"]
    assert (DEFAULT_TARGET.name, DEFAULT_TARGET.capability) == ("sm_90a", 90)


@pytest.mark.parametrize(
    ("device", "name", "other_spellings"),
    [
        ((8, 0), "sm_80", ["80", "8.0", "compute_80"]),
        ((8, 6), "sm_86", ["sm86"]),
        ((8, 7), "sm_87", [" SM_87\n"]),
        ((9, 0), "sm_90a", ["sm_90", "9.0a"]),
        ((10, 0), "sm_100a", ["sm_100", "sm_100f", "10.0"]),
        ((10, 3), "sm_103a", ["sm_103"]),
        ((12, 1), "sm_121a", ["sm_121", "sm_121f"]),
    ],
)
def test_every_spelling_names_the_target_of_the_device(device, name, other_spellings):
    target = target_of(*device)
    assert target.name == str(target) == name
    assert {parse_target(text) for text in [name, *other_spellings]} == {target}


@pytest.mark.parametrize(
    "text", ["", "hopper", "sm_", "sm_9", "sm_9000", "sm_90x", "sm_80a", "sm_90f", "sm_80,sm_90"]
)
def test_junk_is_refused_with_examples(text):
    with pytest.raises(MirgenError, match=f"'{text}' is not a GPU architecture.*sm_90a"):
        parse_target(text)


def test_targets_before_ampere_are_refused():
    with pytest.raises(MirgenError, match="sm_75 is too old: mirgen needs sm_80"):
        parse_target("sm_75")
    with pytest.raises(MirgenError, match="sm_70 is too old"):
        target_of(7, 0)
