"""Print the tables of docs/moving-over.md from the code's: `python -m tests.tools.flag_tables`."""

from nano_npu.cli.flags import as_flag
from nano_npu.other_engines import table


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def flags(names):
    short = {long: short for short, long in table.SHORT_FLAGS.items()}
    return code(word for flag in map(as_flag, names) for word in (flag, short.get(flag)) if word)


def markdown(*rows):
    head, *body = (f"| {left} | {right} |\n" for left, right in rows)
    return "".join([head, "|---|---|\n", *body])


def names_for(mapping):
    """{their name: ours} as {ours: their names}."""
    return {ours: [theirs for theirs in mapping if mapping[theirs] == ours] for ours in mapping.values()}


def value_rows():
    for name, spellings in table.VALUES.items():
        for ours, theirs in names_for(spellings).items():
            yield f"{flags([name])}: {code(theirs)}", code([ours]) if ours else "Left to the model's files"
    for ours, theirs in names_for(table.CALL_PARSERS).items():
        yield f"`--tool-call-parser`: {code(theirs)}", code([ours])
    yield f"`--reasoning-parser`: {code(table.THINK_PARSERS)}", "`--reasoning`"


def tables():
    aliases = [(flags(theirs), code([as_flag(ours)])) for ours, theirs in names_for(table.ALIASES).items()]
    translated = [(flags(row.names), row.meaning) for row in table.TRANSLATED]
    return [
        markdown(("Their flag", "Here"), *aliases, *translated),
        markdown(("Their value", "Here"), *value_rows()),
    ]


if __name__ == "__main__":
    print(*tables(), sep="\n")
