"""The values of a schema's `format` that are enforced. Any other is only a label.

llguidance has its own patterns for JSON strings. These are for strings that a call format writes without
quotes, and each allows the usual spellings.
"""

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += r"|(\d\d(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOSTNAME = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = rf"([\w.~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})*"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+W|\d+[YMD]|\d+Y\d+M|(\d+Y)?\d+M\d+D|(\d+D)?T(\d+[HMS]|\d+H\d+M|(\d+H)?\d+M\d+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": rf"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(({_HEX}{{1,4}}:){{1,4}}|:)((:{_HEX}{{1,4}}){{1,3}}|:)",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
