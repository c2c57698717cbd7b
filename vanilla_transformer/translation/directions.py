"""Which languages a model has, and which of its directions a user means."""

from collections.abc import Collection

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.decoding import ModelFacts
from vanilla_transformer.text.languages import same_language, tag_for

Direction = tuple[str | None, str | None]


def directions_of(facts: ModelFacts, tags: Collection[str]) -> list[Direction]:
    if facts.directions:
        return [(source, target) for source, target in (one.split(":") for one in facts.directions)]
    targets = [tag[2:-2] for tag in sorted(tags)] if len(tags) > 1 else [facts.target_language]
    return [(facts.source_language, target) for target in targets]


def choose_direction(
    facts: ModelFacts, tags: Collection[str], source: str | None, target: str | None, tag: str | None
) -> tuple[str | None, str | None, str | None]:
    """The source and the target as the model names them, and its tag. "mul" where several remain."""
    if not (source or target or tag):
        return facts.source_language, facts.target_language, None
    if target and tag:
        raise UserError("Both a target and a language tag are given: leave one out.")
    known = fitting = directions_of(facts, tags)
    for side, name in enumerate((source, target or (tag if facts.directions else None))):
        if name:
            name = name.strip("<> ")
            exact = [own for own in fitting if own[side] == name]
            fitting = exact or [own for own in fitting if _may_be(own[side], name, bool(facts.directions))]
    sources, targets = ({own[side] for own in fitting} for side in (0, 1))
    if not fitting or (target and len(targets) > 1):
        asked = " ".join(
            f"{word} {name}" for word, name in (("from", source), ("into", target or tag)) if name
        )
        choices = ", ".join(f"{one or 'any'} to {other}" for one, other in known)
        raise UserError(f"This model does not translate {asked}: it has {choices}.")
    found = targets.pop() if len(targets) == 1 else tag.strip("<> ") if tag else "mul"
    return (
        sources.pop() if len(sources) == 1 else "mul",
        found,
        tag or (tag_for(found, tags) if len(tags) > 1 else None),
    )


def _may_be(own: str | None, asked: str, is_exact: bool) -> bool:
    """A model may not name its language at all."""
    return (
        same_language(own or "", asked)
        or (own or "").casefold() == asked.casefold()
        or (own in (None, "mul") and not is_exact)
    )
