"""Currencies as people write them: codes, signs, words and hundredths."""

from __future__ import annotations

import re

from greentrain.core.errors import SettingError

_DOLLARS = "USD AUD CAD NZD SGD HKD TWD MXN"
_CODES = f"{_DOLLARS} BRL CHF CNY CZK DKK EUR GBP ILS INR JPY KRW NOK PLN SAR SEK ZAR"
# The currencies that each name may mean. The first holds unless another setting says otherwise.
_WHOLE = {code.lower(): code for code in _CODES.split()} | {
    "$": _DOLLARS, "dollar": _DOLLARS, "us$": "USD", "usdollar": "USD", "a$": "AUD", "au$": "AUD",
    "c$": "CAD", "ca$": "CAD", "nz$": "NZD", "s$": "SGD", "hk$": "HKD", "nt$": "TWD", "r$": "BRL",
    "€": "EUR", "euro": "EUR", "£": "GBP", "pound": "GBP", "franc": "CHF", "yen": "JPY",
    "yuan": "CNY", "rmb": "CNY", "₹": "INR", "rupee": "INR", "₩": "KRW", "won": "KRW",
    "₪": "ILS", "zł": "PLN", "kč": "CZK",
}  # fmt: skip
_CENTS = f"{_DOLLARS} EUR ZAR"
_HUNDREDTHS = {
    "ct": f"EUR {_DOLLARS}", "cent": _CENTS, "c": _CENTS, "¢": _CENTS, "uscent": "USD",
    "eurocent": "EUR", "c€": "EUR", "€ct": "EUR", "p": "GBP", "pence": "GBP", "rp": "CHF",
    "rappen": "CHF", "öre": "SEK",
}  # fmt: skip
# No one of their currencies is the usual one.
_AMBIGUOUS = {"¥": "JPY or CNY", "kr": "SEK, NOK or DKK", "øre": "NOK or DKK"}
_BEFORE_NUMBER = re.compile(r"([^-+\d.,]{1,4}?) ?([-+]?[\d.,].*)", re.DOTALL)


def find_currency(unit: str) -> tuple[float, list[str]] | None:
    """The size of `unit` in whole units of money, and the codes that it may stand for."""
    name = re.sub(r"[-. ]", "", unit.lower())
    if name in _AMBIGUOUS:
        raise SettingError(f"{unit!r} could be {_AMBIGUOUS[name]}; write the currency's code")
    for size, names in ((1.0, _WHOLE), (0.01, _HUNDREDTHS)):
        if codes := names.get(name) or names.get(name.removesuffix("s")):
            return size, codes.split()
    return None


def currency_last(text: str) -> str:
    """`$5k` as `5k $`, and `$300 AUD` as `300 AUD`. Any other text stays as it is."""
    match = _BEFORE_NUMBER.fullmatch(text.strip())
    if not match or not (first := find_currency(match[1])):
        return text
    sign, rest = match.groups()
    return rest if rest[-3:].upper() in first[1] else f"{rest} {sign}"
