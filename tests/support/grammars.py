"""Constraints of any depth."""


def ref_chain(length):
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "integer"}}}


def lark_chain(length):
    rules = (f'r{i}: "a" r{i + 1}' for i in range(length))
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def gbnf_chain(length):
    rules = (f'r{i} ::= "a" r{i + 1}' for i in range(length))
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "b"'])


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema
