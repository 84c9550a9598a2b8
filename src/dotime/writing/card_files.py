"""Prevents an export's dataset card and Croissant file from describing a replaced suite."""

from dotime.errors import UsageError
from dotime.places import Place

CARD, CROISSANT = "README.md", "croissant.json"
CARD_TAG = "- dotime"  # This line in the front matter distinguishes our card from any other README.


def refuse_stale_cards(place: Place) -> None:
    """Refuse to write a suite beside an old card or Croissant file.

    They are not deleted, since their authors may have added to them.
    """
    try:
        names = place.names()
    except FileNotFoundError:
        return
    has_card = CARD in names and CARD_TAG.encode() in place.read(CARD).splitlines()
    stale = [CARD] * has_card + [CROISSANT] * (CROISSANT in names)
    if stale:
        raise UsageError(
            f"{place} holds an export, and its {' and '.join(stale)} would go on stating the old "
            "suite's licence and size. Move that description away, or write the suite elsewhere "
            'and export it again with --to hub --overwrite (to="hub", overwrite=True)'
        )
