"""Hypothesis strategies worked out from the entry types, so a new type or field is covered."""

import msgspec
from hypothesis import strategies as st
from msgspec import inspect

# Extremes, and the ordinary values that let a record get past a rule's first checks.
_INTEGERS = st.sampled_from([0, 1, 2, -1, 100, 2**31]) | st.integers(-(2**63), 2**63 - 1)
_FLOATS = st.sampled_from([0.0, 0.5, 30.0, -1.0, 5e-324]) | st.floats(-1e19, 1e19)
# All but the surrogates. `st.characters` would take seconds to build its table of categories.
_CHARACTERS = (st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)
_TEXT = st.lists(_CHARACTERS | st.sampled_from('"\\[]{}\n\r\u2028\x85'), max_size=8).map("".join)


def values(annotation):
    """Any value of the type."""
    return _of(inspect.type_info(annotation))


def _of(kind):
    match kind:
        case inspect.NoneType():
            return st.none()
        case inspect.BoolType():
            return st.booleans()
        case inspect.IntType():
            return _INTEGERS
        case inspect.FloatType():
            return _FLOATS
        case inspect.StrType():
            return _TEXT
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.UnionType():
            return st.one_of(*map(_of, kind.types))
        case inspect.TupleType():
            return st.tuples(*map(_of, kind.item_types))
        case inspect.VarTupleType():
            return st.lists(_of(kind.item_type), max_size=2).map(tuple)
        case inspect.ListType():
            return st.lists(_of(kind.item_type), max_size=2)
        case inspect.DictType():
            return st.dictionaries(_of(kind.key_type), _of(kind.value_type), max_size=2)
        case inspect.StructType():
            required = {f.name: _of(f.type) for f in kind.fields if f.required}
            optional = {f.name: _of(f.type) for f in kind.fields if not f.required}
            fields = st.fixed_dictionaries(required, optional=optional)
            return fields.map(lambda given: kind.cls(**given))
    raise NotImplementedError(f"Add a strategy for {kind}.")


@st.composite
def edited(draw, entries):
    """The entries, with a few fields of a few of them set to anything that their types allow."""
    entries = list(entries)
    for index in draw(st.lists(st.integers(1, len(entries) - 1), min_size=1, max_size=4)):
        entries[index] = _edited(draw, entries[index])
    return entries


def _edited(draw, struct):
    field = draw(st.sampled_from(msgspec.structs.fields(struct)))
    old = getattr(struct, field.name)
    if isinstance(old, msgspec.Struct):
        new = _edited(draw, old)
    elif old and isinstance(old, tuple) and isinstance(old[0], msgspec.Struct):
        new = tuple(_edited(draw, item) for item in old)
    else:
        new = draw(values(field.type))
    return msgspec.structs.replace(struct, **{field.name: new})
