"""Users' text, made safe to show."""


def plain(text: str) -> str:
    """Spell out control characters, which a terminal would obey and a file may refuse."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
