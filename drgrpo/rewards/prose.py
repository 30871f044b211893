"""Which number a sentence concludes with, and whether another is offered beside it."""

import re
from itertools import pairwise

from .notation import plain
from .quantities import Number, Quantity, find_quantities

SENTENCE_END = re.compile(r"(?<!\bapprox)(?<!\bRs)[.!?]\**+(?=\s|\Z)|\n|。")
CORRECTION = re.compile(
    r"\b(?:wait|oops|actually|sorry|mistake|error|wrong|incorrect|correct(?:ion|ed|ing)|rather|i mean|scratch that"
    r"|forgot|missed|meant|hmm+|should (?:be|have)|but(?=[ $\\(]*(?:boxed\{)?\Z)"
    r"|no(?=[,.:!])|mis(?:add|count|read|calculat)\w{0,4}|re-?(?:check|comput|calculat|count|do)\w{0,4})\b",
    re.IGNORECASE,
)
_DOUBT = (
    r"\b(?:or(?! rather)|maybe|perhaps|possibly|alternatively|otherwise|unless"
    r"|(?:could|might|may) (?:also |well )?be)\b"
)
DOUBT = re.compile(
    rf"{_DOUBT}|\b(?:either|options?|guess|possibility|candidates?|alternative|another)\b", re.IGNORECASE
)

_FILLER = r"(?:\W|\b(?:it|that|is|s|be|was|even|about|around|just|else|the|answer|total|[a-z](?= ?=))\b)"
_OFFERS_NEXT = re.compile(rf"{_DOUBT}{_FILLER}{{0,20}}+\Z", re.IGNORECASE)
_NUMBER_WORD = (
    r"(?:[a-z]{3,5}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)"
)
_LEAVES_OPEN = re.compile(
    rf"(?: [a-z]{{1,20}})?,? \(?or (?:more|less|fewer|higher|lower|greater|above|below|something|{_NUMBER_WORD})\b"
    r"(?! (?:dozen|half|third|quarter))"
)
_FOLLOWS_A_WORD = re.compile(rf"\b{_NUMBER_WORD} or \Z", re.IGNORECASE)
_OPENS_WITH = re.compile(r"(?:\W|\b(?:about|approximately|exactly|equal to|[a-z](?= ?=))\b){0,20}+", re.IGNORECASE)
_BOUND = re.compile(r"\W{0,9}(?:at least|at most|up to|over|under|above|below)\W{0,9}", re.IGNORECASE)
_LIST_GAP = re.compile(
    r"°?(?: ?(?!(?:and|to|through|vs)\b)(?P<unit>[a-z]{1,20}+))?[ ,;|&/]{0,4}+"
    r"(?P<word>and |to |through |vs\.? |\.\.\.,? ?)?(?:[a-z] ?= ?)?"
)
_UNIT = re.compile(r"°? ?(?!(?:and|or)\b)([a-z]{1,20})")
_SETTING = re.compile(r"\b(?:on|in|after|by|at|for|during) (?:[a-z]{1,20} )?\Z", re.IGNORECASE)
_PREPOSITION = r"in|after|over|per|within|during|across|among|between|from|on|out of|every|each|all|than|not|instead of"
_DETERMINER = r"the|a|an|all|each|every|those|these|his|her|their|its"
_CIRCUMSTANCE = re.compile(
    rf"\b(?:(?:{_PREPOSITION})|(?:{_PREPOSITION}|for|of|to|with) (?:{_DETERMINER})(?: (?!total|sum)[a-z]+)?) \Z", re.I
)
_DURATION = re.compile(r" (?:second|minute|hour|day|week|month|year)s?\b")
_GOODS = re.compile(r" (?!(?:dollars?|cents?|euros?|each|apiece|in|total)\b)[a-z]")
_ASIDE = re.compile(
    r"(?:\(|\b(?:after|because|since|when|if|which|given|assuming|including|leaving|(?:by|from) [a-z]+ing)\b"
    r"|(?<!\bha[sd] )(?<!have )(?<!need )(?<!needs )(?<!going )(?<!able )\bto (?!a\b|about|approx)[a-z]+ )"
    r"(?P<rest>[^,)]*+)\Z",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(r"\b(?:is|are|was|were|be|so|thus|therefore|gives?|get|total|rounds?|rounded|meaning)\b|[=:]")
_GAP = 120  # characters: numbers further apart have nothing to do with each other


def stated_number(before: str, statement: str, after: str) -> Number | None:
    """The number in a marked answer, unless it or the text around it offers another."""
    statement = re.sub(r"\A- (?=\d)", "-", plain(statement).strip())
    text = ""
    quantities: list[Quantity] = []
    for place, piece in enumerate((plain(before), statement, plain(after))):
        piece, bold = _without_bold(piece)
        found = find_quantities(piece, offset=len(text))
        if place == 1:
            inside, start, emphasised = found, len(text), {len(text) + position for position in bold}
        text, quantities = text + piece, quantities + found
    if not inside or _BOUND.fullmatch(text, start, inside[0].start):
        return None
    if _OPENS_WITH.fullmatch(text, start, inside[0].start) and not inside[0].is_calculation:
        corrected = [b for a, b in pairwise(inside) if CORRECTION.search(text, a.end, b.start)]
        chosen = corrected[-1] if corrected else inside[0]
    else:
        chosen = _conclusion(text, inside, emphasised)
    return _unless_hedged(text, quantities, chosen)


def concluding_number(reply: str) -> Number | None:
    """With nothing marked: what the last sentence that has a number concludes with."""
    text = re.sub(r"(?im)^ ?(?:[-*•] |#{1,6} )|\bstep \d+|(?<!\S)\(?[a-e]\) (?=-?\d)", "", plain(reply))
    if re.search(r"(?m)^ ?1[.)] ", text):
        text = re.sub(r"(?m)^ ?\d{1,2}[.)] ", "", text)
    text, bold = _without_bold(text)
    if not (quantities := find_quantities(text)):
        return None
    start = max((end.end() for end in SENTENCE_END.finditer(text, 0, quantities[-1].start + 1)), default=0)
    sentence = [quantity for quantity in quantities[:-1] if quantity.start >= start] + quantities[-1:]
    if len(sentence) == 1 and _BOUND.fullmatch(text, start, sentence[0].start):
        return None
    return _unless_hedged(text, quantities, _conclusion(text, sentence, bold))


def _without_bold(text: str) -> tuple[str, set[int]]:
    """The text, and the positions in it that were bold."""
    parts, bold, position = text.split("**"), set[int](), 0
    for index, part in enumerate(parts):
        if index % 2:
            bold.update(range(position, position + len(part)))
        position += len(part)
    return "".join(parts), bold


def _conclusion(text: str, sentence: list[Quantity], bold: set[int]) -> Quantity:
    """The last number, passing over those that only give circumstances: "$18 in 3 days", "18 (2 each)"."""
    sentence = [quantity for quantity in sentence if quantity.end - 1 in bold] or sentence
    chosen = sentence[0]
    for previous, quantity in pairwise(sentence):
        gap = text[previous.end : quantity.start][-_GAP:]
        if quantity.is_calculation and quantity.number:
            is_passed_over = False
        elif _is_circumstance(gap, text[quantity.end : quantity.end + 10]):
            is_passed_over = not _SETTING.search(text, max(chosen.start - 30, 0), chosen.start)
        elif quantity.is_calculation or _CONCLUDES.search(gap):
            is_passed_over = False
        else:  # After a result, and within a circumstance, it takes a new clause to change the subject.
            is_passed_over = "," not in gap and (chosen.is_calculation or (previous is not chosen and len(gap) < 20))
        chosen = chosen if is_passed_over else quantity
    return chosen


def _is_circumstance(before: str, after: str) -> bool:
    if _CIRCUMSTANCE.search(before) or before == " of ":
        return True
    # "$36 for 4 tickets" and "63 miles for 2 weeks", but not "9 eggs for $63".
    if before.endswith(" for ") and (_DURATION.match(after) or (before == " for " and _GOODS.match(after))):
        return True
    aside = _ASIDE.search(before)
    return aside is not None and not _CONCLUDES.search(aside[0])


def _unless_hedged(text: str, quantities: list[Quantity], chosen: Quantity) -> Number | None:
    if chosen.number is None or _LEAVES_OPEN.match(text, chosen.end):
        return None
    if _FOLLOWS_A_WORD.search(text, max(chosen.start - 20, 0), chosen.start):
        return None
    place = quantities.index(chosen)
    # Outwards in each direction, for as long as the neighbours are alternatives: 17, 18, 18 is still a list.
    for neighbours in (quantities[place::-1], quantities[place:]):
        for near, far in pairwise(neighbours):
            first, second = (near, far) if near.start < far.start else (far, near)
            if not _are_alternatives(text, first, second, chosen):
                break
            if far.number is None or not far.number.matches(chosen.number):
                return None
    return chosen.number


def _are_alternatives(text: str, first: Quantity, second: Quantity, chosen: Quantity) -> bool:
    gap = text[first.end : second.start]
    if len(gap) > _GAP:
        return False
    if _OFFERS_NEXT.search(gap):
        # "18, or 9 + 9" and "3 more than Tom, or 15 + 3 = 18" explain.
        return not second.is_calculation or (first.is_calculation and second.number is not None)
    if first.is_calculation or second.is_calculation:
        return False
    if gap.startswith(" if ") and text.startswith((" if ", " otherwise"), second.end):
        return True
    if SENTENCE_END.search(gap):
        return _stands_alone(text, first) and _stands_alone(text, second) and not re.search(r"[\w#]", gap)
    if gap.strip() == "(":
        return text.startswith(")", second.end)
    if not (link := _LIST_GAP.fullmatch(gap)):
        return False
    if link["word"]:
        return link["word"] == "and " or not link["unit"]
    unit = _UNIT.match(text, second.end)
    if link["unit"] or (unit and first is chosen):  # "After 3 days, 18 apples" and "18, 4 more than before"
        return unit is not None and unit[1] == link["unit"]
    return not (unit and _SETTING.search(text, max(first.start - 30, 0), first.start))  # "On day 3, 18 apples"


def _stands_alone(text: str, quantity: Quantity) -> bool:
    is_first = re.search(r"(?:\A|[\n.#]|\bis|:) ?\Z", text[max(quantity.start - 9, 0) : quantity.start])
    return bool(is_first and re.match(r" ?(?:[.,\n]|\Z)", text[quantity.end : quantity.end + 3]))
