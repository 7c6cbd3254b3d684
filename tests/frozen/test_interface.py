import pytest

from parts import interface


@pytest.mark.parametrize("name", interface.LISTS)
def test_every_flag_name_and_field_is_kept(name):
    released = set((interface.FROZEN / name).read_text(encoding="utf-8").splitlines())
    assert released and interface.broken(released, set(interface.LISTS[name]())) == set()


@pytest.mark.parametrize(
    ("gone", "new", "breaks"),
    [
        ([], ["tool run --fast: switch", "tool stop", "tool stop argument 1: required"], False),
        (["tool run --in: required"], [], False),
        (["tool run --in: value"], [], True),
        (["tool run --in: value"], ["tool run --in: switch"], True),
        ([], ["tool run --out: required"], True),
        ([], ["tool run argument 1: required"], True),
        ([], ["Client.room limit: required"], True),
    ],
)
def test_only_a_loss_or_a_new_demand_breaks_a_list(gone, new, breaks):
    then = {"tool", "tool run", "tool run --in: value", "tool run --in: required", "Client.room"}
    assert bool(interface.broken(then, then - set(gone) | set(new))) == breaks
