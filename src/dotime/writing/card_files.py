"""Keep an export's card and Croissant file from describing a suite that has been replaced."""

from dotime.errors import UsageError
from dotime.places import Place

CARD, CROISSANT = "README.md", "croissant.json"
CARD_TAG = "- dotime"  # a line of the card's front matter, which tells it from another README


def refuse_stale_cards(place: Place) -> None:
    """Refuse to write a suite beside them. They are not deleted, since authors add to them."""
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
