"""Grammars that llguidance cannot cope with, and a seeded source of odd ones."""

import json


def chain_of_references(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}}


def endless_to_compile(number=0):
    return {"regex": "a?" * (20_000 + number)}


# Its first masks are quick, so no trial would find that a later one never ends.
ENDLESS_AFTER_X = {"regex": "[01][01](y[a-z]{30}|x" + "(a|b)*" * 20_000 + "c)"}
AMBIGUOUS = {"grammar": "start: s\ns: s s | /[a-e ]/"}
# The lexer runs out of fuel, and all the matchers of a grammar share one lexer.
SPOILED_AFTER_X = {"regex": "[01][01](y[a-z]{30}|x" + "a?" * 20_000 + ")"}

_COUNTS = [0, 1, 2, 7, 300, 10**9, 10**30, -1]


def random_regex(rng, depth=3):
    if not depth:
        return rng.choice(["a", "the", "[a-e ]", ".", r"\d", r"\p{L}", "[^a]", "é", "", "^", r"\b", "[z-a]"])
    left, right = (random_regex(rng, depth - 1) for _ in range(2))
    repeat = rng.choice(["*", "+", "?", f"{{{rng.choice(_COUNTS)}}}", f"{{1,{rng.choice(_COUNTS)}}}"])
    return rng.choice([left + right, f"({left}|{right})", f"({left}){repeat}", left])


def random_schema(rng, depth=3):
    count = rng.choice(_COUNTS)
    if not depth:
        return rng.choice(
            [
                {"type": "string", "pattern": random_regex(rng, 2)},
                {"type": "string", "minLength": count},
                {"type": "number", "minimum": count, "multipleOf": rng.choice([0, 0.1, 7, 1e-300])},
                {"type": "integer", "maximum": count},
                {"enum": [None, count, "\x00", {}]},
                {"$ref": rng.choice(["#", "#/nowhere", "#/properties/a"])},
                {},
                False,
            ]
        )
    parts = [random_schema(rng, depth - 1) for _ in range(2)]
    return rng.choice(
        [
            {"type": "object", "properties": dict(zip("ab", parts, strict=True)), "required": ["a"]},
            {"type": "array", "items": parts[0], rng.choice(["minItems", "maxItems"]): count},
            {rng.choice(["anyOf", "allOf", "oneOf"]): parts},
        ]
    )


def random_rules(rng, start, arrow, terminal):
    names = [start, "p", "q"]

    def alternative():
        symbols = rng.choices([*names, '"a"', '"the"', terminal, terminal], k=rng.randint(1, 3))
        return " ".join(symbol + rng.choice(["", "", "", "*", "?", "{2,40}"]) for symbol in symbols)

    return "\n".join(f"{name}{arrow} {alternative()} | {alternative()} | {terminal}" for name in names)


def random_structure(rng):
    """A value for `structured_outputs`. One in five has a character changed."""
    kind, text = rng.choice(
        [
            ("regex", random_regex(rng)),
            ("json", json.dumps(random_schema(rng, rng.randint(0, 3)))),
            ("grammar", random_rules(rng, "start", ":", f"/{random_regex(rng, 1)}/")),
            ("grammar", random_rules(rng, "root", " ::=", "[a-e ]")),
        ]
    )
    if rng.random() < 0.2:
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice('(){}[]"\\%|\n\x00🙂') + text[at + 1 :]
    return {kind: text}
