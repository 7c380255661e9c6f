"""Tell missing values from labels that are spelt like them, such as NA for North America."""

from jaxrobust.cli.reader import cells
from jaxrobust.cli.reader.cells import Column


def among_labels(column: Column, literal: Column, notes: list[str]) -> Column:
    """Which labels are missing. Raises if there is no telling.

    Args:
        column: Text.
        literal: Which of its cells the file marks as text, by quotation marks or by their type.
        notes: Gets a line if a word could have been read the other way.
    """
    missing = cells.is_missing(column)
    words = missing & ~cells.is_empty(column)
    if not words.any() or missing.all() or cells.holds_numbers(column):
        return missing

    def case(chosen: Column) -> str:
        row = int(chosen.index[chosen][0])
        return f"{column[row]!r} in row {row} of column {column.name!r}"

    if (kept := words & literal).any():
        notes.append(
            f"Kept {case(kept)} as a label, since the file stores it as text; if it means a "
            f"missing value, give --na {column[kept].iloc[0]!r}."
        )
    # A program that quotes every label, as R does, leaves only missing values bare.
    if (bare := words & ~literal).any() and not literal[~missing].all():
        codes = column[~missing].drop_duplicates().str.fullmatch("[A-Za-z]{2}")
        if (alike := bare & (column.str.len() == 2)).any() and codes.mean() > 0.5:
            raise ValueError(
                f"{case(alike)} is ambiguous: it could be a missing value, or a code like the "
                f"others. Give --na {column[alike].iloc[0]} to leave such rows out, or --na '' to "
                "keep them."
            )
        notes.append(
            f"{case(bare)} is ambiguous, and was read as a missing value; if it is a label, give "
            "--na '' to keep it."
        )
    return missing & ~kept
