"""How dates and durations are written, as patterns that both Python and Arrow can match."""

import re
from collections.abc import Sequence

CLOCK = "[0-9]{1,2}:[0-9]{2}.*"
_TIME_OF_DAY = f"(?:(?:T|,? +){CLOCK})?"
_TO_31 = "(?:0?[1-9]|[12][0-9]|3[01])"
_DAY = f"{_TO_31}(?:st|nd|rd|th)?"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)"
)
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_GAP = "[-/., ]"
_IN_WORDS = f"(?i:{_WEEKDAY}(?:{_DAY}{_GAP}*{_MONTH}{_GAP}*|{_MONTH}{_GAP}*{_DAY}{_GAP}+))"
# The forms in which either of the first two figures may be the day. 1.2.10 is more likely a label.
_YEAR_LAST = f"{_TO_31}[-/.]{_TO_31}[-/.][0-9]{{4}}"
_PADDED = "(?:0[1-9]|[12][0-9]|3[01])"
_SHORT_YEAR_LAST = f"(?:{_TO_31}/{_TO_31}/|{_PADDED}[-.]{_PADDED}[-.])[0-9]{{2}}"
EITHER_ORDER = f"(?:{_YEAR_LAST}|{_SHORT_YEAR_LAST}){_TIME_OF_DAY}"
SHORT_YEAR = f"(?:{_SHORT_YEAR_LAST}|{_IN_WORDS}[0-9]{{2}}){_TIME_OF_DAY}"
_YEAR_FIRST = f"[0-9]{{4}}[-/.](?:0?[1-9]|1[0-2]|(?i:{_MONTH}))[-/.][0-9]{{1,2}}"
DATE = f"(?:{_YEAR_FIRST}|{_IN_WORDS}[0-9]{{4}}){_TIME_OF_DAY}|{EITHER_ORDER}|{SHORT_YEAR}"
WHOLE_MONTH = f"[0-9]{{4}}[-/](?:0[1-9]|1[0-2])|(?i:{_MONTH}){_GAP}*[0-9]{{4}}"
DURATION = f"-?[0-9]+ days?,? [+]?{CLOCK}"  # As Python prints one.
# Periods that the command leaves as labels.
_PERIOD = f"(?i:{_MONTH}[- ]?[0-9]{{2}}|[12][0-9]{{3}}[- ]?q[1-4])"
_LIKE_TIME = re.compile(f"{DATE}|{WHOLE_MONTH}|{_PERIOD}|{DURATION}")


def look_like_times(texts: Sequence[str]) -> bool:
    """Whether most of some distinct texts are dates or durations, in any common style."""
    return 2 * sum(bool(_LIKE_TIME.fullmatch(text.strip())) for text in texts) > len(texts)
