"""Tells Lightning's classes by name, since its two packages each have their own."""


def is_a(value: object, name: str) -> bool:
    return any(cls.__name__ == name for cls in type(value).__mro__)
