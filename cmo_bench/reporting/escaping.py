"""Make users' text safe for each output format."""

import re
import unicodedata

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    "$": r"$\$$",  # in text mode it needs a font that some installations have only as bitmaps
    # A row's first [ or * would be read as an argument of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "†": r"$^\dagger$",
    "±": r"$\pm$",
    "↓": r"$\downarrow$",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    # pdflatex has no Greek letters in text mode.
    **{
        letter: f"$\\{name if letter.islower() else name.capitalize()}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
    },
}


def escape_undecodable(text: str) -> str:
    """Replace the surrogates of an undecodable file name with hexadecimal escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_latex(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(escape_undecodable(text).split()))
    text = "".join(LATEX_ESCAPES.get(character, character) for character in text)
    return re.sub(r"-(?=-)", "-{}", text).replace(" vs. ", r" vs.\ ")  # -- would become a dash


def escape_markdown(text: str, starts_line: bool = False) -> str:
    # An underscore inside a word is not markup, and most keys have one.
    text = re.sub(r"[\\`*<>|$&~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    # Headings, list items and link definitions start a line.
    return re.sub(r"^(\d*)([#+\[-]|(?<=\d)[.)](?= ))", r"\1\\\2", text) if starts_line else text
