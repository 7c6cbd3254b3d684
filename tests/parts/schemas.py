"""JSON schemas that between them use most of what structured output supports."""

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    {"type": "object"},
    {"type": "string", "minLength": 3, "maxLength": 9},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 125},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"enum": ["DEF", "DE", "the end", 3, None, ["é", {"ü": "日本"}]]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT, {"type": "null"}], "items": False, "minItems": 3},
    {"type": "array", "items": record(x=DIGIT, y=DIGIT), "minItems": 1, "maxItems": 3},
    {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 1},
    {"anyOf": [record(error=SHORT), record(value=DIGIT)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99}]},
    record(name=SHORT, age=DIGIT, member={"type": "boolean"}),
    record(name=SHORT, nickname=SHORT, age=DIGIT) | {"required": ["age"]},
    record(price={"type": "number", "minimum": 0.5, "maximum": 20}, unit={"type": ["string", "null"]}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(outer=record(inner=record(leaf=DIGIT), tags={"type": "array", "items": SHORT, "maxItems": 2})),
    record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(**{'a "b"\\': {"$ref": "#/$defs/n"}, "<|end|>": {"const": "x\n"}}) | {"$defs": {"n": DIGIT}},
]

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DOUBLE = 1.7976931348623157e308
# Schemas that llguidance or a strict validator refuses as they are, each with a value that fits and one that does not.
BEYOND_GRAMMARS = [
    ({"type": "object", "propertyNames": SHORT, "additionalProperties": DIGIT}, {"a": 1}, {"too long": 1}),
    ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": False}}, [1, 2], [1, 1]),
    ({"type": "string", "pattern": ZOD_EMAIL}, "a@b.co", "a..b@b.co"),
    ({"type": "string", "pattern": r"^[\w-.]+$", "description": None}, "a-b", "a b"),
    ({"type": "string", "pattern": r"\b\p{Lu}", "maxLength": 2**53}, "a E", "a e"),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5, 2**63),
    ({"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE, "multipleOf": 0.01}, 0.07, 0.075),
    ({"oneOf": [{"type": "integer"}, {"type": "integer", "minimum": 5}]}, 1, 6),
    (
        {"type": "object", "patternProperties": {"^a": DIGIT, "b$": DIGIT}, "additionalProperties": False},
        {"a": 1},
        {"c": 1},
    ),
    ({"type": "array", "items": [DIGIT], "not": {"const": [2]}}, [1], [2]),
]
