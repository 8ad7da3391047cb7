"""Escapes text from the audited repo, so that no terminal or CI runner takes it for a command."""

import re

# GitHub obeys `::name` after any indentation. It, Azure and TeamCity obey `##[`, `##vso[` and the like anywhere.
_LINE_COMMAND = re.compile(r"^((?:[ \t]|\x1b\[[0-9;]*m)*)::", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"##(?=\w*\[)")


def visible(text: str, *, keep: str = "") -> str:
    """Spell out control characters, bidi overrides, lone surrogates and all else that has no glyph, except `keep`."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character in keep else character.encode("unicode_escape").decode()
        for character in text
    )


def defuse_commands(output: str, *, hash_sign: str = r"\x23", colon: str = r"\x3a") -> str:
    """Respell what a CI runner would obey. Give it finished output, since two harmless pieces can join into one."""
    output = _LINE_COMMAND.sub(lambda match: f"{match[1]}{colon}:", output)
    return _INLINE_COMMAND.sub(lambda _: "#" + hash_sign, output)


def defuse_markup(document: str) -> str:
    """For HTML and XML, which read back the same."""
    return defuse_commands(document, hash_sign="&#35;", colon="&#58;")
