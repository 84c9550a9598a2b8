"""This module escapes text for LaTeX, and estimates how wide it will be when printed.

The output must compile with no extra package, in pdfLaTeX's default font. That font lacks letters
such as ą and ð, has Greek only in formulas, and prints <, > and | as other signs.
"""

import re
import unicodedata

# A character that pdfLaTeX does not know would stop it, so this macro prints its code point.
UNKNOWN_CHARACTER = (
    r"\def\dotimechar#1#2{\ifdefined\Umathchar#1\else"
    r"\ifcsname u8:\detokenize{#1}\endcsname#1\else{\tiny[U+#2]}\fi\fi}%"
)


def _in_t1_font(command: str) -> str:
    return rf"\UseTextSymbol{{T1}}{{\{command}}}"


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.lower() if letter.islower() else name.title()}$"


T1_SIGNS = {
    **{"ð": "dh", "Ð": "DH", "þ": "th", "Þ": "TH", "đ": "dj", "Đ": "DJ", "ŋ": "ng", "Ŋ": "NG"},
    **{"«": "guillemotleft", "»": "guillemotright", "„": "quotedblbase"},
    "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}": "guilsinglleft",
    "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}": "guilsinglright",
    "\N{SINGLE LOW-9 QUOTATION MARK}": "quotesinglbase",
    "\N{OGONEK}": "k{}",
}
ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": r"\textendash{}",
    **{sign: _in_t1_font(command) for sign, command in T1_SIGNS.items()},
    **{letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"},
    **{"ς": r"$\varsigma$", "ϑ": r"$\vartheta$", "ϕ": r"$\phi$", "ϵ": r"$\epsilon$"},
    # The other Greek letters look like Latin ones, and have no command.
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # noqa: RUF001
}
ACCENTS_ABOVE = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306", "`'^~=u", strict=True))
ACCENTS_ABOVE |= dict(zip("\u0307\u0308\u030a\u030b\u030c", '."rHv', strict=True))
ACCENTS_BELOW = {"\u0323": "d", "\u0327": "c", "\u0331": "b"}
OGONEK = "\u0328"

# In ems of Computer Modern, rounded up. A character that is not listed counts as a whole em.
WIDTHS = {
    **dict.fromkeys("il.,:;!'[]|", 0.28),
    **dict.fromkeys(" -fj", 0.34),
    **dict.fromkeys("rstI()", 0.4),
    **dict.fromkeys("cez", 0.45),
    **dict.fromkeys("ago0123456789*/\N{EN DASH}", 0.5),
    **dict.fromkeys("bdhknpquvxyJS_", 0.56),
    **dict.fromkeys("wBCEFLPTZ", 0.73),
    **dict.fromkeys("ADGHKNOQRUVXY+=\N{MINUS SIGN}", 0.79),
    **{"m": 0.84, "W": 1.03},
}


def escaped(text: str) -> str:
    """Escape one line of text, which must have no control characters."""
    text = "".join(map(_character, unicodedata.normalize("NFC", text)))
    text = re.sub(r"([-',])(?=\1)", r"\1{}", text)  # LaTeX would print a pair as one sign
    # A leading bracket or star would be read as an argument of the previous line's command.
    return re.sub(r"^\s*[\[*(]", r"{}\g<0>", text)


def _character(character: str) -> str:
    if character in ESCAPES or character.isascii():
        return ESCAPES.get(character, character)
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_letter = base.isalpha() and (base.isascii() or base in ESCAPES)
    if not is_letter or not {*ACCENTS_ABOVE, *ACCENTS_BELOW, OGONEK}.issuperset(accents):
        return rf"\dotimechar{{{character}}}{{{ord(character):04X}}}"
    letter = ESCAPES.get(base, base)
    # Greek has only these two accents, which need other commands in a formula.
    if letter.startswith("$"):
        commands = {"\u0301": r"\acute", "\u0308": r"\ddot"}
        if not set(accents) <= set(commands):
            return rf"\dotimechar{{{character}}}{{{ord(character):04X}}}"
        formula = letter.strip("$")
        for accent in accents:
            formula = f"{commands[accent]}{{{formula}}}"
        return f"${formula}$"
    if letter in "ij" and accents and accents[0] in ACCENTS_ABOVE:
        letter = "\\" + letter  # without its dot
    for accent in accents:
        if accent == OGONEK:
            letter = rf"\UseTextAccent{{T1}}{{\k}}{{{letter}}}"
        else:
            letter = f"\\{(ACCENTS_ABOVE | ACCENTS_BELOW)[accent]}{{{letter}}}"
    return letter


def width_of(text: str) -> float:
    """Estimate the printed width of unescaped text, in ems."""
    letters = unicodedata.normalize("NFD", text)
    return sum(WIDTHS.get(one, 1) for one in letters if not unicodedata.combining(one))


def wrapped(text: str, width: float, *, at_every_break: bool = False) -> list[str]:
    """Wrap text to `width` ems, breaking after a space or punctuation where possible."""
    pieces: list[str] = []
    for word in re.split(r"(?<=[ _/,@-])(?! )", text):
        pieces += [word] if width_of(word.strip()) <= width else _filled(list(word), width)
    lines = pieces if at_every_break else _filled(pieces, width)
    return [line.strip() for line in lines if line.strip()] or [""]


def _filled(pieces: list[str], width: float) -> list[str]:
    lines = [""]
    for piece in pieces:
        if lines[-1] and width_of((lines[-1] + piece).strip()) > width:
            lines.append("")
        lines[-1] += piece
    return lines
