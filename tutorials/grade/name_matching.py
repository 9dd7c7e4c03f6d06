"""Normalises names, so that a name in a gradebook can be compared with one in a path."""

import re
import unicodedata


def name_words(name: str) -> list[str]:
    """Split a name into words: "Ana O'Lee", "O'Lee, Ana" and "ana_olee" give the same list."""
    name = re.sub("['\u2019]", "", unicodedata.normalize("NFC", name).casefold())
    found = re.findall(r'[^\s_,.:/"&-]+', name)
    # A person's names come in either order, but "Lab 1 Group 2" is not "Lab 2 Group 1".
    return found if re.search(r"\d", name) else sorted(found)


def same_letters(name: str, other: str) -> bool:
    """Whether two names have the same letters, as Canvas's "Lee, Ana" and "leeana" do.

    Anagrams match too, so use this only to confirm a match by id.
    """
    first, second = (
        sorted(filter(str.isalnum, unicodedata.normalize("NFKD", each.casefold())))
        for each in (name, other)
    )
    return first == second


def moodle_folder_name(name: str) -> str:
    """A group's name without the characters that Moodle removes from folder names."""
    name = re.sub(r"""[&<>"`|':\\/]""", "", unicodedata.normalize("NFC", name))
    return " ".join(name.replace("_", " ").split())
