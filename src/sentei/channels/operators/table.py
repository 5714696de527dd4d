"""The table of rules, by operator name."""

from collections.abc import Callable

from sentei.channels.shadows import Call

Rule = Callable[[Call], None]

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enter a function as the rule for some operators, whose names are separated by spaces."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter
