"""Compares names as a platform writes them in a gradebook with the same names in paths."""

import re
import unicodedata


def words(name: str) -> list[str]:
    """The same for "Ana O'Lee", "O'Lee, Ana" and the file name "ana_olee"."""
    name = re.sub("['\u2019]", "", unicodedata.normalize("NFC", name).casefold())
    found = re.findall(r'[^\s_,.:/"&-]+', name)
    # A person's names come in either order, but "Lab 1 Group 2" is not "Lab 2 Group 1".
    return found if re.search(r"\d", name) else sorted(found)


def letters(name: str) -> list[str]:
    """The same for Canvas's "Lee, Ana" and "leeana". It only confirms an id: anagrams agree too."""
    return sorted(filter(str.isalnum, unicodedata.normalize("NFKD", name.casefold())))


def moodle_folder(name: str) -> str:
    """A group's name without the characters that Moodle removes from a folder's."""
    name = re.sub(r"""[&<>"`|':\\/]""", "", unicodedata.normalize("NFC", name))
    return " ".join(name.replace("_", " ").split())
