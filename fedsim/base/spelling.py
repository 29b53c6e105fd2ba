"""Hooks that English spells in two ways. Under the other spelling one would silently do nothing."""

_OURS = {"personalized": "personalised", "instruct_personalizing": "instruct_personalising"}


def refuse_other_spelling(subclass: type) -> None:
    for other, ours in _OURS.items():
        if other in vars(subclass) and ours not in vars(subclass):
            raise TypeError(f"{subclass.__name__} has `{other}`, which fedsim does not read. Write `{ours}`")
