"""Pools of small recipes. Each kind of part leads two of them."""

from tests.proof.workload import LEG_KINDS, NESTING_KINDS, SIMPLE_KINDS, Part, Recipe

EVERY_KIND = (*SIMPLE_KINDS, *NESTING_KINDS)
_UNDOS = ("whole", "whole", "partial", None)


def pool(chance, kinds=EVERY_KIND):
    simple = [kind for kind in kinds if kind in SIMPLE_KINDS]
    # What follows a part gives its compensation a reason to run.
    endings = [(), (), ("pay",), *([("broken",)] if "broken" in kinds else [])]

    def part(kind, is_outer=True):
        inner = ()
        if kind in NESTING_KINDS:
            nests = kind in LEG_KINDS and is_outer and chance.random() < 0.3
            # A leg's output is a branch's, which a small packet limit refuses.
            fitting = [one for one in simple if one != "bulky" or kind not in LEG_KINDS]
            inner = (part(chance.choice(LEG_KINDS if nests else fitting), is_outer=False),)
        return Part(kind, chance.choice(_UNDOS), inner)

    return [
        Recipe(
            tuple(map(part, (kind, *chance.choice(endings)))),
            compensate_on_failure,
            listens=chance.random() < 0.3,
            takes_turns=chance.random() < 0.06,
            inlines=chance.random() < 0.4,
        )
        for kind in kinds
        for compensate_on_failure in (False, True)
    ]


def may_fail(parts):
    return any(part.kind == "broken" or may_fail(part.inner) for part in parts)
