"""Finds installed fonts for the characters that matplotlib's font lacks, such as Chinese ones."""

from functools import cache

from matplotlib import font_manager


def find_missing_characters(font_path: str, characters: frozenset[str]) -> frozenset[str]:
    font = font_manager.get_font(font_path)
    return frozenset(
        character for character in characters if not font.get_char_index(ord(character))
    )


@cache
def find_fallback_fonts(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return the font families to add for `characters`, and the characters that no font has."""
    default_path = font_manager.findfont(font_manager.FontProperties())
    missing_characters = find_missing_characters(default_path, characters)
    families: list[str] = []
    if not missing_characters:
        return families, missing_characters
    # Search the files, because matplotlib's cached list lacks any font that was installed later.
    for path in sorted(font_manager.findSystemFonts()):
        try:
            remaining_characters = find_missing_characters(path, missing_characters)
            family = font_manager.get_font(path).family_name
            if remaining_characters == missing_characters or "LastResort" in family.replace(
                " ", ""
            ):
                continue  # LastResort has a placeholder for every character
            font_manager.fontManager.addfont(path)
        except (OSError, RuntimeError):  # an unreadable file, or a bitmap font
            continue
        families.append(family)
        missing_characters = remaining_characters
        if not missing_characters:
            break
    return families, missing_characters
